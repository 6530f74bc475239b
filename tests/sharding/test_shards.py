"""Shard folders, run in one process."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import opfuse
from opfuse.core.building import weights
from opfuse.core.io.blobs import InMemory, Joined
from sharded_cases import BIAS, CLASSES, FEED, HIDDEN, LABELS, LOSS, WEIGHT, expected, head, loss_of
from support import (
    BACKENDS,
    BF16,
    assert_close,
    attributes,
    fused_nodes,
    model,
    normal,
    python,
    run_stock,
    torch_gradients,
)

FLAT = np.array([-1])


def check(folder, feed, want, tolerance=1e-5, **options):
    session = opfuse.ShardedSession(folder, **options)
    assert session.output_names == list(want)
    for got, each in zip(session.run(None, feed), want.values(), strict=True):
        assert_close(got, each, tolerance)


def shapes(path):
    return [list(each.dims) for each in onnx.load(path).graph.initializer]


def with_gradients(original, folder, ranks, wrt, **options):
    opfuse.shard(original, folder, ranks)
    opfuse.grad(folder, "y", wrt, **options).save(folder)
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_the_loss_and_gradients_in_either_order(tmp_path, ranks):
    opfuse.shard(head(), tmp_path / "a", ranks)
    check(tmp_path / "a", FEED, {"y": expected()["y"]})
    opfuse.grad(tmp_path / "a", "y", "h,w,c").save(tmp_path / "b")
    opfuse.shard(opfuse.grad(opfuse.optimize(head()).model, "y", "h,w,c").model, tmp_path / "c", ranks)
    for backend in BACKENDS:
        check(tmp_path / "b", FEED, expected(), backend=backend)
    check(tmp_path / "c", FEED, expected(), keep_loaded=False)


def test_all_scores_of_a_soft_capped_head_and_their_gradients(tmp_path):
    weight, bias = WEIGHT.copy(), BIAS.copy()
    weight[:, 900], bias[[400, 900]] = weight[:, 400], 3  # a tie between two ranks
    original = model(
        f"""(float[B, S, 80] h) => (float[B, S, {CLASSES}] z) {{
            p = MatMul(h, w) q = Add(p, c) d = Div(q, cap) t = Tanh(d) z = Mul(t, cap) }}""",
        w=weight, c=bias, cap=np.float32(9),
    )  # fmt: skip
    hidden = HIDDEN.copy()
    hidden[0, 0] = weight[:, 400]
    feed = {"h": hidden, "labels": LABELS}
    scored = opfuse.score(original, outputs="entropy,argmax,loss", verify=False).model
    opfuse.shard(scored, tmp_path, 3)

    def logits(h, w, c):
        return 9 * torch.tanh((h @ w + c) / 9)

    def entropy(*operands):
        return torch.distributions.Categorical(logits=logits(*operands)).entropy()

    arrays = {"h": hidden, "w": weight, "c": bias}
    tensors = [torch.from_numpy(each).double() for each in arrays.values()]
    want = {"entropy": entropy(*tensors).float().numpy(), "argmax": logits(*tensors).argmax(-1).numpy()}
    want["loss"] = loss_of(logits(*tensors)).float().numpy()
    assert want["argmax"][0, 0] == 400
    want |= dict(zip(("h_grad", "w_grad", "c_grad"), torch_gradients(entropy, *arrays.values()), strict=True))
    opfuse.grad(tmp_path, "entropy", "h,w,c").save(tmp_path)
    check(tmp_path, feed, want)
    assert not any(CLASSES in shape for shape in shapes(tmp_path / "rank1.onnx"))


def test_each_rank_holds_only_its_slice(tmp_path):
    listing = with_gradients(head(), tmp_path, 3, "w,c")
    assert listing["heads"][0]["vocabulary"] == [[0, 368], [368, 736], [736, 1103]]
    assert [each["kind"] for each in listing["exchanges"]] == ["all_gather"]
    for rank, (start, end) in enumerate(listing["heads"][0]["vocabulary"]):
        onnx.checker.check_model(path := tmp_path / f"rank{rank}.onnx")
        proto = onnx.load(path)
        stored = {
            tuple(each.dims): onnx.numpy_helper.to_array(each)
            for each in proto.graph.initializer
            if np.prod(each.dims) > 9
        }
        assert stored.keys() == {(end - start, 80), (end - start,)}
        assert (stored[end - start, 80] == WEIGHT.T[start:end]).all()
        [node] = [each for each in fused_nodes(proto) if each.op_type == "FusedLinearOnlineMaxSum"]
        assert [attributes(node)[f"vocab_{side}_index"] for side in ("start", "end")] == [start, end]
        assert [dim.dim_value for dim in proto.graph.output[1].type.tensor_type.shape.dim] == [
            80,
            end - start,
        ]
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 1.3 * WEIGHT.nbytes


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-3), (BF16, 3e-2)])
def test_16_bits(tmp_path, dtype, tolerance):
    h, w, c = (each.astype(dtype) for each in (HIDDEN, WEIGHT, BIAS))
    with_gradients(head(dtype=dtype), tmp_path, 3, "h,w,c")
    check(tmp_path, {"h": h, "t": LABELS}, expected(h=h, w=w, c=c), tolerance)


@pytest.mark.parametrize("opset", [13, 18])
def test_a_tied_embedding_is_sharded_too(tmp_path, opset):
    original = model(
        f"""(int64[B, S] ids, int64[B, S] t) => (float y) {{
            h = Gather(e, ids) a = Tanh(h) w = Transpose(e) z = MatMul(a, w) {LOSS} }}""",
        opset,
        e=WEIGHT.T.copy(),
        flat=FLAT,
    )
    ids = np.array([[5, 5, -1, 700], [367, 368, 0, 5]])
    listing = with_gradients(original, tmp_path, 3, "e")
    assert "is sharded with it" in listing["notes"][0]
    assert [CLASSES, 80] not in shapes(tmp_path / "rank0.onnx")
    check(
        tmp_path,
        {"ids": ids, "t": LABELS},
        expected(lambda e: loss_of(e[ids].tanh() @ e.T), e=WEIGHT.T.copy()),
    )
    with pytest.raises(opfuse.OpfuseError, match="token id out of range"):
        opfuse.ShardedSession(tmp_path).run(None, {"ids": ids + CLASSES, "t": LABELS})


def test_a_weight_with_another_reader_stays_whole_and_the_report_says_so(tmp_path):
    original = model(
        f"(float[B, S, 80] h, int64[B, S] t) => (float y) "
        f"{{ [mean] m = ReduceMean(w) a = Add(h, m) z = MatMul(a, w) {LOSS} }}",
        w=WEIGHT,
        flat=FLAT,
    )
    assert "'w' also stays whole on every rank, since ReduceMean 'mean'" in str(
        opfuse.shard(original, tmp_path, 2)
    )
    opfuse.grad(tmp_path, "y", "w").save(tmp_path)
    check(
        tmp_path,
        FEED,
        expected(lambda w: loss_of((torch.from_numpy(HIDDEN).double() + w.mean()) @ w), w=WEIGHT),
    )


def test_trainable_and_given_weights_are_sliced_as_they_are_fed(tmp_path):
    other = normal(80, CLASSES, seed=5) / 4
    with_gradients(head(), tmp_path / "a", 3, "h,w,c", trainable=True)
    opfuse.shard(tmp_path / "a", tmp_path / "b", 2)
    for folder in "ab":
        check(tmp_path / folder, FEED, expected())
        check(tmp_path / folder, {**FEED, "w": other}, expected(h=HIDDEN, w=other, c=BIAS))
    given = model(
        f"(float[B, S, 80] h, float[80, {CLASSES}] w, float[{CLASSES}] c, int64[B, S] t) => (float y) "
        f"{{ p = MatMul(h, w) z = Add(p, c) {LOSS} }}",
        flat=FLAT,
    )
    with_gradients(given, tmp_path / "c", 5, "h,w,c")
    check(tmp_path / "c", {**FEED, "w": WEIGHT, "c": BIAS}, expected())


def test_two_heads_a_temperature_and_a_z_loss(tmp_path):
    original = model(
        f"""(float[B, S, 80] h, int64[B, S] t) => (float total, float[B, S, 80] a) {{
            a = Tanh(h) p = MatMul(a, w) q = Add(p, c) z = Div(q, heat) {LOSS}
            lse = ReduceLogSumExp<keepdims = 0>(rows, last) penalty = ReduceMean<keepdims = 0>(lse)
            s = MatMul(h, v) r = Flatten<axis = 2>(s) y2 = SoftmaxCrossEntropyLoss<ignore_index = -100>(r, u)
            total = Sum(y, y2, penalty) }}""",
        w=WEIGHT, c=BIAS[None], v=normal(80, 1200) / 4, heat=np.float32(2), flat=FLAT, last=FLAT,
    )  # fmt: skip
    whole = opfuse.grad(original, "total", "h,w,c,v").model
    opfuse.shard(original, tmp_path, 3)
    opfuse.grad(tmp_path, "total", "h,w,c,v").save(tmp_path)
    check(
        tmp_path,
        FEED,
        dict(zip([each.name for each in whole.graph.output], run_stock(whole, FEED), strict=True)),
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("classes", [slice(0, 368), slice(1102, None)])
def test_logits_that_are_not_finite(tmp_path, poison, classes):
    bias = BIAS.copy()
    bias[classes] = poison
    original, feed = head(bias=bias), {"h": HIDDEN, "t": np.full_like(LABELS, 500)}
    opfuse.shard(original, tmp_path, 3)
    check(tmp_path, feed, {"y": run_stock(original, feed)[0]})


def test_a_weight_in_a_constant_node_and_an_embedding_of_its_own(tmp_path):
    table = normal(CLASSES, 80, seed=2)
    original = model(
        f"(int64[B, S] ids, int64[B, S] t) => (float y) {{ h = Gather(e, ids) z = MatMul(h, w) {LOSS} }}",
        e=table,
        flat=FLAT,
    )
    original.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["v"], value=onnx.numpy_helper.from_array(WEIGHT.T.copy()))
    )
    original.graph.node.insert(1, onnx.helper.make_node("Transpose", ["v"], ["w"]))
    assert "'e' is a weight of its own, so it stays whole" in str(opfuse.shard(original, tmp_path, 2))
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 2.2 * WEIGHT.nbytes
    ids = LABELS.clip(0)
    opfuse.grad(tmp_path, "y", "v").save(tmp_path)
    check(
        tmp_path,
        {"ids": ids, "t": LABELS},
        expected(lambda v: loss_of(torch.from_numpy(table[ids]).double() @ v.T), v=WEIGHT.T.copy()),
    )


def test_a_stored_folder_of_format_1_opens_and_keeps_its_original_names(tmp_path):
    """Made by `shard` from `z = MatMul(h, w)` with the mean loss, where w is [2, 3] and counts from 0 to 5."""
    stored, h, t = Path(__file__).with_name("format1"), normal(4, 2), np.array([0, 2, 1, 2])
    want = expected(
        lambda w: torch.nn.functional.cross_entropy(torch.from_numpy(h).double() @ w, torch.from_numpy(t)),
        w=np.arange(6, dtype=np.float32).reshape(2, 3),
    )
    check(stored, {"h": h, "t": t}, {"y": want["y"]})
    opfuse.grad(stored, "y", "w").save(tmp_path)
    check(tmp_path, {"h": h, "t": t}, want)


def test_resharding_leaves_a_replaced_file_alone(tmp_path):
    opfuse.shard(head(), tmp_path, 2)
    (tmp_path / "rank1.onnx").write_text("mine")
    opfuse.shard(head(), tmp_path, 1)
    assert [each.name for each in tmp_path.glob("rank1.*")] == ["rank1.onnx"]


def test_no_rows(tmp_path):
    with_gradients(head(), tmp_path, 2, "w")
    _, gradient = opfuse.ShardedSession(tmp_path).run(None, {"h": HIDDEN[:0], "t": LABELS[:0]})
    assert_close(gradient, np.zeros_like(WEIGHT))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slicing_and_joining_blobs(axis):
    array = normal(7, 5, 3)
    parts = [weights.sliced(ir.Tensor(array), axis, span) for span in (range(1), range(1, array.shape[axis]))]
    assert (parts[1].numpy() == np.delete(array, 0, axis)).all()
    assert (weights.concatenated(parts, axis).numpy() == array).all()
    blob = Joined([(InMemory(b"abcdef"), range(1, 3)), (InMemory(b"XY"), range(1))], 2)
    assert all(blob.read(i, n) == b"bcXefY"[i : i + n] for i in range(6) for n in range(7 - i))


def test_slicing_streams(tmp_path):
    classes, hidden = 2**17, 1024
    proto = model(
        f"(float[N, {hidden}] h, int64[N] t) => (float y) {{ z = MatMul(h, w) y = SoftmaxCrossEntropyLoss(z, t) }}"
    )
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[hidden, classes], data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(4 * classes * hidden)
    onnx.save(proto, tmp_path / "m.onnx")
    code = "import opfuse; opfuse.shard('m.onnx', 's', 2); print(open('/proc/self/status').read().split('VmHWM:')[1])"
    assert int(python("-c", code, cwd=tmp_path).stdout.split()[0]) * 1024 < 2 * classes * hidden
    shutil.rmtree(tmp_path / "s")


def test_the_commands(cli):
    onnx.save(head(), "m.onnx")
    np.savez("in.npz", **FEED)
    assert (
        "over 3 ranks: [0, 368) [368, 736) [736, 1103)" in cli("shard", "m.onnx", "-o", "s", "--ranks", 3).out
    )
    assert cli("grad", "s", "-o", "g", "--of", "y", "--wrt", "h,w,c").status == 0
    assert cli("run", "g", "--inputs", "in.npz", "-o", "out.npz").status == 0
    for name, want in expected().items():
        assert_close(np.load("out.npz")[name], want)
    assert "would overwrite a shard" in cli("run", "s", "--inputs", "in.npz", "-o", "s/rank0.data").err
    assert "the shards' outputs agree" in cli("verify", "m.onnx", "s").out
    onnx.save(head(WEIGHT * 2), "other.onnx")
    assert cli("verify", "other.onnx", "s", "--inputs", "in.npz").status == 1
    first = Path("s/manifest.json").read_bytes()
    assert cli("shard", "s", "-o", "s", "--ranks", 2).status == 0
    assert not Path("s/rank2.onnx").exists()
    assert cli("shard", "m.onnx", "-o", "s", "--ranks", 3).status == 0
    assert Path("s/manifest.json").read_bytes() == first


def test_atc_exports_every_ranks_range(tmp_path):
    original = model(
        f"(float16[B, S, 80] h, int64[B, S] t) => (float y) {{ p = MatMul(h, w) z = Cast<to = 1>(p) {LOSS} }}",
        w=WEIGHT.astype(np.float16),
        flat=FLAT,
    )
    with_gradients(original, tmp_path / "s", 3, "h,w")
    export = opfuse.export_atc(tmp_path / "s", tmp_path / "atc", "Ascend910B3", {"B": 2, "S": 4})
    heads = [entry for entry in export.entries if entry["op"] == "FusedLinearOnlineMaxSum"]
    assert [[each["value"] for each in entry["attr"][:2]] for entry in heads] == [
        [0, 368],
        [368, 736],
        [736, 1103],
    ]
    assert [entry["input_desc"][1]["shape"] for entry in heads] == [[368, 80], [368, 80], [367, 80]]
    huaweis = [node for node in export.manifest["nodes"] if "kernel" not in node]
    assert [node["rank"] for node in huaweis] == [0] * 3 + [1] * 3 + [2] * 3
    assert {node["rank"] for node in export.manifest["nodes"] if "kernel" in node} == {0, 1, 2}
    names = {node.get("entry") for node in huaweis}
    assert all(entry["input_desc"][0]["shape"][0] == 8 for entry in export.entries if entry["name"] in names)
    assert not opfuse.check_atc(tmp_path / "atc/ops.json", "Ascend910B3").errors


def edit_manifest(**fields):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: (s / "rank1.onnx").unlink(), "rank1.onnx is missing"),
        (lambda s: (s / "rank1.data").unlink(), "rank1.data is missing"),
        (lambda s: (s / "manifest.json").unlink(), "no shard folder"),
        (lambda s: shutil.copy("other/rank1.data", s), "different model"),
        (lambda s: shutil.copy("other/rank1.onnx", s), "different model"),
        (lambda s: shutil.copy(s / "rank0.onnx", s / "rank1.onnx"), "different model or rank"),
        (lambda s: (s / "rank0.data").write_bytes((s / "rank0.data").read_bytes()[:-64]), "damaged"),
        (lambda s: (s / "manifest.json").write_text("{"), "is damaged"),
        (edit_manifest(format_version=2), "upgrade opfuse"),
        (edit_manifest(ranks=1), "is damaged"),
        (edit_manifest(exchanges=[{"kind": "x", "send": "a", "receive": "b"}]), "is damaged"),
        (edit_manifest(exchanges=[{"kind": "all_sum", "send": "a", "receive": "b"}]), "manifest.json"),
        (edit_manifest(exchanges=[]), "manifest.json"),
    ],
)
def test_a_damaged_folder_is_refused(cli, damage, message):
    opfuse.shard(head(), "s", 2)
    opfuse.shard(head(WEIGHT * 2, BIAS * 2), "other", 2)
    np.savez("in.npz", **FEED)
    damage(Path("s"))
    done = cli("run", "s", "--inputs", "in.npz", "-o", "out.npz")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert message in done.err
    assert not Path("out.npz").exists()


SMALL = "float[N, 80] h, int64[N] t"


@pytest.mark.parametrize(
    ("graph", "ranks", "message"),
    [
        (f"({SMALL}) => (float[N, 3] z) {{ z = MatMul(h, w) }}", 2, "no head with a loss"),
        (
            f"({SMALL}) => (float y, float[N, 3] z) {{ z = MatMul(h, w) y = SoftmaxCrossEntropyLoss(z, t) }}",
            2,
            "needed in full",
        ),
        (
            f"({SMALL}) => (float y) {{ z = MatMul(h, w) y = SoftmaxCrossEntropyLoss(z, t) }}",
            4,
            "more than the 3 classes",
        ),
        (f"({SMALL}) => (float y) {{ z = MatMul(h, w) y = SoftmaxCrossEntropyLoss(z, t) }}", 0, "1 or more"),
        (
            f"({SMALL}) => (float y) {{ r = RandomNormalLike(h) z = MatMul(r, w) y = SoftmaxCrossEntropyLoss(z, t) }}",
            2,
            "is random",
        ),
    ],
)
def test_what_cannot_be_sharded(tmp_path, graph, ranks, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.shard(model(graph, w=normal(80, 3)), tmp_path / "s", ranks)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("name", ["rank0.onnx", "manifest.json"])
def test_foreign_files_are_not_written_over(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(opfuse.OpfuseError, match="choose another folder"):
        opfuse.shard(head(), tmp_path, 2)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("position", [70, -1])
def test_verify_finds_a_changed_byte(tmp_path, position):
    opfuse.shard(head(), tmp_path, 2)
    data = bytearray((tmp_path / "rank1.data").read_bytes())
    data[position] ^= 1
    (tmp_path / "rank1.data").write_bytes(data)
    with pytest.raises(opfuse.OpfuseError, match=r"rank1\.data is damaged"):
        opfuse.verify_shards(head(), tmp_path)
