#!/bin/sh
# Runs a command in a new network namespace that has only loopback. MPI's and PyTorch's launchers listen on
# every interface, whatever they are told. MPI finds interfaces in /sys, so that is mounted anew.
set -eu
[ "$(id -u)" -eq 0 ] && as_root= || as_root=--map-root-user
exec unshare $as_root --net --mount sh -c 'mount -t sysfs sysfs /sys && ip link set lo up && exec "$@"' sh "$@"
