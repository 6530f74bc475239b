#!/bin/sh
# Runs a command in a new network namespace that has only loopback. MPI's and PyTorch's launchers listen on
# every interface, whatever they are told.
set -eu
[ "$(id -u)" -eq 0 ] && as_root= || as_root=--map-root-user
exec unshare $as_root --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
