import itertools

import numpy as np
import onnx
import pytest

import opfuse
from opfuse.models import sites
from support import attributes, declined, fuse, fused_nodes, labels, model, normal, operators

# Each gives `i`, the masked column, and turns `k`, the picked logit, into `p`.
MASKINGS = {
    "where": ("i# = Where(out#, zero, d#)", "p# = Where(out#, nothing, k#)"),
    "inverted": ("in# = Not(out#) i# = Where(in#, d#, zero)", "p# = Where(in#, k#, nothing)"),
    "scatter": (
        "nz# = NonZero(out#) at# = Transpose(nz#) n# = Shape<start = 1>(nz#) "
        "fill# = Expand(zero, n#) i# = ScatterND(d#, at#, fill#)",
        "zeros# = ConstantOfShape(n#) p# = ScatterND(k#, at#, zeros#)",
    ),
    "clipped": ("i# = Clip(d#, zero, top#)", "p# = Where(out#, nothing, k#)"),
}


def wide_exponentials(proto):
    """The Exp nodes of more than one number per row."""
    graph = onnx.shape_inference.infer_shapes(proto).graph
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in graph.value_info}
    return [node for node in graph.node if node.op_type == "Exp" and ranks.get(node.input[0]) != 1]


def megatron(widths, masking="where", softmax=False, more="", outputs=""):
    index, zeroing = MASKINGS[masking]
    shard = f"""z# = Sub(x#, column) e# = Exp(z#) s# = ReduceSum<keepdims = 0>(e#, last)
        below# = Less(t, start#) above# = GreaterOrEqual(t, end#) out# = Or(below#, above#) d# = Sub(t, start#)
        {index} c# = Unsqueeze(i#, last) g# = GatherElements<axis = -1>(z#, c#) k# = Squeeze(g#, last) {zeroing}"""

    def each(text, joint=" "):
        return joint.join(text.replace("#", str(k)) for k in range(len(widths)))

    constants = {"last": [-1], "zero": 0, "nothing": np.float32(0)}
    for k, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(widths)])):
        constants |= {f"start{k}": start, f"end{k}": end, f"top{k}": end - start - 1}
    inputs = ", ".join(f"float[S, B, {width}] x{k}" for k, width in enumerate(widths))
    return model(
        f"""({inputs}, int64[S, B] t) => (float[S, B] loss {each(", float[S, B, ?] y#") * softmax} {outputs}) {{
            {each("m# = ReduceMax<keepdims = 0>(x#, last)")} m = Max({each("m#", ",")})
            column = Unsqueeze(m, last) {each(shard)}
            s = Sum({each("s#", ",")}) p = Sum({each("p#", ",")}) l = Log(s) loss = Sub(l, p)
            {("sc = Unsqueeze(s, last) " + each("y# = Div(e#, sc)")) * softmax} {more} }}""".replace(
            "Max(m0)", "Identity(m0)"
        ),
        **constants,
    )


def feeds(widths):
    total = sum(widths)
    t = np.array([[0, widths[0] - 1, widths[0]], [total - 1, -100, total + 3]])
    plain = {f"x{k}": 3 * normal(2, 3, width, seed=k) for k, width in enumerate(widths)}
    return [
        {**plain, "t": t},
        {**plain, "x0": np.full_like(plain["x0"], -np.inf), "t": t},
        {**{name: np.round(x) + np.float32(1e7) for name, x in plain.items()}, "t": t},
        {**{name: x[:1, :1] for name, x in plain.items()}, "t": t[:1, :1]},
    ]


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("widths", [(7,), (1,), (5, 3, 9)])
@pytest.mark.parametrize("softmax", [False, True])
def test_one_statistics_node_per_shard(masking, widths, softmax):
    fused = fuse(megatron(widths, masking, softmax), *feeds(widths)).model
    counts = operators(fused)
    assert counts["OnlineMaxSum"] == len(widths)
    assert not wide_exponentials(fused)
    assert not {"ReduceMax", "ReduceSum", "GatherElements", "Div", "NonZero"} & set(counts)


@pytest.mark.parametrize("masking", ["where", "inverted", "scatter"])
def test_a_mask_becomes_the_vocabulary_range(masking):
    nodes = fused_nodes(opfuse.optimize(megatron((5, 3), masking)).model)
    ranges = [tuple(attributes(node).values()) for node in nodes if node.op_type == "OnlineMaxSum"]
    assert sorted(ranges) == [(0, 5), (5, 8)]


def test_an_unmasked_logit_that_is_read_keeps_the_graphs_own_masking():
    original = megatron((5, 3), outputs=", float[S, B] k1")
    assert not wide_exponentials(fuse(original, feeds((5, 3))[0]).model)


def test_a_rank_cut_at_the_all_reduces():
    original = model(
        """(float[N, 7] x, int64[N, 1] t, float[N, 1] m) => (float[N, 1] local, float[N, 1] s, float[N, 1] p) {
            local = ReduceMax(x, last) z = Sub(x, m) e = Exp(z) s = ReduceSum(e, last)
            p = GatherElements<axis = 1>(z, t) }""",
        last=[-1],
    )
    feed = {"x": normal(4, 7), "t": labels(7, 4, 1) - 3, "m": 9 * normal(4, 1)}
    assert not wide_exponentials(fuse(original, feed).model)


def test_a_predicted_logit_from_elsewhere():
    original = model(
        """(float[N, 7] x, float[N, 1] p) => (float[N, 1] loss) {
            m = ReduceMax(x, last) z = Sub(x, m) e = Exp(z) s = ReduceSum(e, last) l = Log(s) loss = Sub(l, p) }""",
        last=[-1],
    )
    assert "Exp" not in operators(fuse(original, {"x": normal(4, 7), "p": normal(4, 1)}).model)


def test_the_textbook_form_with_its_softmax():
    fused = fuse(
        sites.decomposed_loss(7, softmax=True), {"logits": normal(4, 7), "labels": labels(7, 4)}
    ).model
    assert not {"Exp", "ReduceMax", "Div"} & set(operators(fused))


def test_exponentials_that_are_an_output_leave_only_the_tail():
    result = fuse(megatron((7,), outputs=", float[S, B, 7] e0"), feeds((7,))[0], skip=["elementwise"])
    assert [fusion.rule for fusion in result.report.fused] == ["loss-tail"]
    assert "needed in full" in result.report.declined[0].reason


def test_attention_is_no_loss():
    body = "m = ReduceMax(x, last) z = Sub(x, m) e = Exp(z) s = ReduceSum(e, last) y = Div(e, s)"
    assert not declined(model(f"(float[N, 7] x) => (float[N, 7] y) {{ {body} }}", last=[-1]))


def test_a_chip_without_the_loss_keeps_the_graph():
    assert "has no FusedCrossEntropy" in declined(megatron((5, 3)), target="Ascend310P3")
