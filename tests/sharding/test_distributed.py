"""Real jobs, on MPI and on torch.distributed. `make test-distributed` runs these."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import opfuse
from sharded_cases import BIAS, FEED, LABELS, WEIGHT, expected, head
from support import assert_close, mpiexec, require_isolation

pytestmark = pytest.mark.distributed
RUN = "-m", "opfuse", "run", "s", "--inputs", "in.npz", "-o", "out.npz"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(monkeypatch, tmp_path):
    require_isolation()
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **FEED)


def prepare(ranks, original=None, folder="s"):
    opfuse.shard(
        opfuse.grad(opfuse.optimize(original or head(), verify=False).model, "y", "h,w,c").model,
        folder,
        ranks,
    )


def assert_expected(done):
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    for name, want in expected().items():
        assert_close(np.load("out.npz")[name], want)


def assert_failed(done, message):
    assert done.returncode != 0
    assert done.stderr.count(message) == 1, done.stderr
    assert not [each for each in Path().iterdir() if each.name == "out.npz" or each.suffix == ".tmp"]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_the_loss_and_gradients(ranks):
    prepare(ranks)
    assert_expected(mpiexec("-n", ranks, sys.executable, *RUN))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_wrong_rank_count(ranks):
    prepare(2)
    done = mpiexec("-n", ranks, sys.executable, *RUN)
    assert_failed(done, "start it with mpiexec -n 2")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_a_shard_that_only_its_own_rank_misses():
    prepare(2)
    Path("s/rank1.data").unlink()
    assert_failed(mpiexec("-n", 2, sys.executable, *RUN), "rank 1: the shard file s/rank1.data is missing")


@pytest.mark.parametrize(
    ("swap", "message"), [("s", "shards of different models"), ("in.npz", "different arrays")]
)
def test_hosts_with_different_files(swap, message):
    prepare(2)
    prepare(2, head(WEIGHT * 2), "other_s")
    np.savez("other_in.npz", **{**FEED, "t": LABELS[::-1]})
    other = [f"other_{each}" if each == swap else each for each in RUN]
    assert_failed(mpiexec("-n", 1, sys.executable, *RUN, ":", "-n", 1, sys.executable, *other), message)


def test_an_error_on_every_rank_is_shown_once():
    prepare(2)
    np.savez("in.npz", **{**FEED, "t": LABELS + 5000})
    done = mpiexec("-n", 2, sys.executable, *RUN)
    assert_failed(done, "error: rank 0")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", ["1 / 0", "os.kill(os.getpid(), 9)"])
def test_a_fault_in_one_rank_ends_the_job(victim, fault):
    prepare(2)
    Path("fault.py").write_text(f"""
import os
from opfuse.cli import main
from opfuse.sharding import mpi
if mpi.launcher_rank() == {victim}:
    mpi.Mpi.all_sum = lambda *_: {fault}
main()""")
    done = mpiexec("-n", 2, sys.executable, "fault.py", *RUN[2:])
    if "kill" in fault:
        assert done.returncode != 0
        assert not Path("out.npz").exists()
    else:
        assert_failed(done, f"error: rank {victim}: opfuse failed unexpectedly (ZeroDivisionError")


@pytest.mark.parametrize("poisoned", [None, 0, -1])
def test_every_rank_gets_the_same_answer_and_its_own_slice(poisoned):
    bias = BIAS.copy()
    bias[[] if poisoned is None else poisoned] = np.nan
    prepare(3, head(bias=bias))
    code = """
import numpy, opfuse
from opfuse.sharding.mpi import Mpi
job = Mpi()
numpy.savez(f"{job.ranks[0]}.npz", *opfuse.ShardedSession("s", collective=job).run(None, dict(numpy.load("in.npz"))))"""
    assert mpiexec("-n", 3, sys.executable, "-c", code).returncode == 0
    losses, of_input, of_weight, _ = zip(*(np.load(f"{rank}.npz").values() for rank in range(3)), strict=True)
    assert len({each.tobytes() for each in losses}) == len({each.tobytes() for each in of_input}) == 1
    assert np.isnan(losses[0]) == (poisoned is not None)
    assert [each.shape for each in of_weight] == [(80, 368), (80, 368), (80, 367)]


@pytest.mark.pretrained
def test_distilgpt2():
    from opfuse.models import causal_lm

    module = causal_lm.load("distilbert/distilgpt2")
    causal_lm.export(module, Path("gpt.onnx"))
    ids = np.random.default_rng(0).integers(0, 50257, (2, 24))
    np.savez("in.npz", **(feed := {"input_ids": ids, "labels": ids}))
    loss = module(torch.from_numpy(ids), torch.from_numpy(ids))
    wrt = ["lm.lm_head.weight", "lm.transformer.h.0.attn.c_attn.weight", "lm.transformer.ln_f.bias"]
    opfuse.optimize("gpt.onnx", verify=False).save("fused.onnx")
    opfuse.grad("fused.onnx", "loss", wrt).save("whole.onnx")
    whole = opfuse.InferenceSession("whole.onnx").run(None, feed)
    for got, want in zip(
        whole, (loss, *torch.autograd.grad(loss, list(map(module.get_parameter, wrt)))), strict=True
    ):
        assert_close(got, want.detach().numpy(), 1e-3)
    for ranks in 1, 2, 3, 5:
        opfuse.shard("gpt.onnx", "s", ranks)
        opfuse.grad("s", "loss", wrt).save("s")
        done = mpiexec("-n", ranks, sys.executable, *RUN)
        assert done.returncode == 0, done.stderr
        for got, want in zip(np.load("out.npz").values(), whole, strict=True):
            assert_close(got, want, 1e-5)


@contextlib.contextmanager
def second_host():
    """Another network namespace, joined to this one by a veth pair. Gives a launcher that stands in for ssh."""
    holder = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-c", "mount -t sysfs sysfs /sys; echo; exec sleep 600"],
        stdout=subprocess.PIPE,
    )
    try:
        holder.stdout.readline()
        enter = f"nsenter --target {holder.pid} --net --mount --wd={Path.cwd()}"
        setup = f"""set -e
            ip link add wire type veth peer name wire netns {holder.pid}
            ip address add 10.9.0.1/24 dev wire; ip link set wire up
            {enter} sh -ec 'ip address add 10.9.0.2/24 dev wire; ip link set wire up; ip link set lo up'"""
        subprocess.run(setup, shell=True, check=True)
        launcher = Path("launcher").absolute()
        launcher.write_text(f"""#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
[ "$1" = 10.9.0.2 ] && enter='{enter}' || enter=
shift
exec $enter sh -c "$*"
""")
        launcher.chmod(0o755)
        yield launcher
    finally:
        subprocess.run(["ip", "link", "delete", "wire"], check=False)
        os.kill(holder.pid, signal.SIGKILL)
        holder.communicate()


def test_two_hosts_that_each_have_only_their_own_shard(monkeypatch):
    # MPI would otherwise notice that both are one machine, and use shared memory.
    for name, value in {
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
    }.items():
        monkeypatch.setenv(name, value)
    prepare(2)
    shutil.copytree("s", "remote")
    for path in *Path("s").glob("rank1.*"), *Path("remote").glob("rank0.*"):
        path.unlink()
    remote = ["remote" if each == "s" else each for each in RUN]
    with second_host() as launcher:
        hosts = (
            "-launcher",
            "ssh",
            "-launcher-exec",
            launcher,
            "-hosts",
            "10.9.0.1,10.9.0.2",
            "-iface",
            "wire",
        )
        done = mpiexec(*hosts, "-n", 1, sys.executable, *RUN, ":", "-n", 1, sys.executable, *remote)
        received = int(Path("/proc/net/dev").read_text().split("wire:")[1].split()[0])
    assert_expected(done)
    assert received > WEIGHT.nbytes // 2  # rank 1's slice of the gradient


TORCH_JOB = """
import numpy as np, pytest, torch, opfuse.torch
from sharded_cases import BIAS, HIDDEN, LABELS, WEIGHT, expected
from support import assert_close
from opfuse.torch import linear_cross_entropy

torch.distributed.init_process_group("gloo")
group, rank, want = torch.distributed.group.WORLD, torch.distributed.get_rank(), expected()
own = slice(*[0, 1, 552, 1103][rank : rank + 2])
h, w, c = (torch.tensor(each, requires_grad=True) for each in (HIDDEN, WEIGHT.T[own], BIAS[own]))
target = torch.from_numpy(LABELS)
for function in linear_cross_entropy, torch.compile(linear_cross_entropy, backend="aot_eager"):
    loss = function(h, w, target, c, process_group=group)
    wanted = want["y"], want["h_grad"], want["w_grad"].T[own], want["c_grad"][own]
    for got, each in zip((loss, *torch.autograd.grad(loss, (h, w, c))), wanted, strict=True):
        assert_close(got.detach().numpy(), each)
loss = linear_cross_entropy(h, w, target, c, process_group=group)
[first] = torch.autograd.grad(loss, h, create_graph=True)
assert_close(first.detach().numpy(), want["h_grad"])
with pytest.raises(RuntimeError, match="no autograd formula"):
    first.square().sum().backward()
assert linear_cross_entropy(h, w * (np.nan if rank == 1 else 1), target, process_group=group).isnan()
for message, arguments in {
    "rank 2: .*weight .classes, hidden.": (h, w[:, : 80 - rank // 2], target),
    "same input and target": (h, w, target.flip(0) if rank else target),
    "out of range for 1103": (h, w, target + 1200),
}.items():
    with pytest.raises(opfuse.OpfuseError, match=message):
        linear_cross_entropy(*arguments, process_group=group)

weights = torch.linspace(0.5, 2, 1103)
options = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01, "class_weight": weights, "shift": True}
whole = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (HIDDEN, WEIGHT.T, BIAS)]
logits = 3 * torch.tanh(torch.nn.functional.linear(*whole) / 3)

def assert_shared(got, want):
    of_h, of_w, of_c = torch.autograd.grad(want, whole, retain_graph=True)
    results = got.detach(), *torch.autograd.grad(got, (h, w, c))
    for result, each in zip(results, (want.detach(), of_h, of_w[own], of_c[own]), strict=True):
        assert_close(result.numpy(), each.float().numpy())
    bits = [None] * 3
    torch.distributed.all_gather_object(bits, [each.numpy().tobytes() for each in results[:2]])
    assert bits[0] == bits[1] == bits[2]

rows, labels = logits[..., :-1, :].flatten(0, -2), target[..., 1:].flatten()
smoothed = torch.nn.functional.cross_entropy(rows, labels, weights.double(), label_smoothing=0.1)
z = 0.01 * rows[labels >= 0].logsumexp(-1).square().sum() / weights[labels[labels >= 0]].sum()
for function in linear_cross_entropy, torch.compile(linear_cross_entropy, backend="aot_eager"):
    assert_shared(function(h, w, target, c, process_group=group, **options), smoothed + z)
tokens = opfuse.torch.linear_token_statistics(h, w, target, c, 3.0, temperature=0.5, process_group=group)
policy = torch.distributions.Categorical(logits=logits / 0.5)
assert torch.equal(tokens.argmax, logits.argmax(-1))
log_prob = policy.log_prob(target.clamp(min=0)) * (target >= 0)
assert_shared((tokens.log_prob + 2 * tokens.entropy).mean(), (log_prob + 2 * policy.entropy()).mean())
assert not opfuse.torch.linear_token_statistics(h, w * 0, target, process_group=group).argmax.any()
for message, wrong in {
    "rank 1: label_smoothing": {"label_smoothing": 2.0 * (rank == 1)},
    "different options": {"z_loss": 0.1 * rank},
    "have different options": {"class_weight": weights + rank},
    "all 1103 classes": {"class_weight": weights[own]},
}.items():
    with pytest.raises(opfuse.OpfuseError, match=message):
        linear_cross_entropy(h, w, target, process_group=group, **wrong)
torch.distributed.destroy_process_group()
"""


def test_a_torch_process_group():
    Path("job.py").write_text(TORCH_JOB)
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    launch = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        "--master-addr=127.0.0.1",
        "job.py",
    )
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(launch, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
