"""The pass rotary, against the unfused graph. In float32 no bit may change."""

import numpy as np
import pytest

from support import attributes, declined, fuse, fused_nodes, model, normal, operators

ROTARY = "RotaryPositionEmbedding"
HALVES = "a = Slice(x, i0, i4, last) b = Slice(x, i4, i8, last)"
NEIGHBOURS = "a = Slice(x, i0, i8, last, i2) b = Slice(x, i1, i8, last, i2)"
GATHERED = "p = Reshape(x, in_pairs) a = Gather<axis=-1>(p, zero) b = Gather<axis=4>(p, one)"
SPLIT = "a, b = Split<axis=-1>(x)"
SUM = "u = Mul(x, cos) v = Mul(sin, t) y = Add(v, u)"
PRODUCTS = (
    "ac = Mul(a, cos) bs = Mul(b, sin) f = Sub(ac, bs) bc = Mul(cos, b) as = Mul(a, sin) g = Add(as, bc)"
)
ROTATE_HALF = f"{HALVES} n = Neg(b) t = Concat<axis=-1>(n, a) {SUM}"


def stacked(result, first, second):
    pieces = f"l = Unsqueeze({first}, last) r = Unsqueeze({second}, last)"
    return f"{pieces} k = Concat<axis=-1>(l, r) {result} = Reshape(k, whole)"


def graph(nodes, table="T, 8", x="float[B, 2, T, 8] x", more="", opset=17):
    constants = {f"i{number}": np.array([number]) for number in (0, 1, 2, 4, 8)}
    constants |= {"last": [-1], "zero": 0, "one": 1, "in_pairs": [0, 0, 0, 4, 2], "whole": [0, 0, 0, 8]}
    constants |= {"order": [4, 5, 6, 7, 0, 1, 2, 3], "signs": np.repeat(np.float32([-1, 1]), 4)}
    inputs = f"{x}, float[{table}] cos, float[{table}] sin"
    return model(f"({inputs}) => (float[?, 2, ?, 8] y {more}) {{ {nodes} }}", opset, **constants)


def feed(*table, **x):
    return {"cos": normal(*table), "sin": normal(*table, seed=1), **(x or {"x": normal(3, 2, 5, 8)})}


@pytest.mark.parametrize(
    ("nodes", "width", "mode"),
    [
        (ROTATE_HALF, 8, 0),
        (f"{SPLIT} n = Neg(a) t = Concat<axis=3>(b, n) {SUM.replace('Add(v, u)', 'Sub(u, v)')}", 8, 0),
        (f"s = Gather<axis=-1>(x, order) t = Mul(signs, s) {SUM}", 8, 0),
        (f"{NEIGHBOURS} n = Neg(b) {stacked('t', 'n', 'a')} {SUM}", 8, 1),
        (f"{GATHERED} n = Neg(b) {stacked('t', 'n', 'a')} {SUM}", 8, 1),
        (f"{SPLIT} {PRODUCTS} y = Concat<axis=-1>(f, g)", 4, 0),
        (f"{GATHERED} {PRODUCTS} {stacked('y', 'f', 'g')}", 4, 1),
    ],
)
def test_spellings(nodes, width, mode):
    result = fuse(graph(nodes, f"T, {width}"), feed(5, width), tolerance=0)
    assert [(node.op_type, attributes(node)) for node in fused_nodes(result.model)] == [
        (ROTARY, {"mode": mode})
    ]
    assert not operators(result.model).keys() & {"Mul", "Slice", "Split", "Gather"}


def test_part_of_each_head_in_an_old_opset():
    original = graph(f"x = Slice(wide, i0, i8, last) {ROTATE_HALF}", x="float[B, 2, T, 12] wide", opset=11)
    result = fuse(original, feed(5, 8, wide=normal(3, 2, 5, 12)), tolerance=0)
    assert operators(result.model) == {"Slice": 1, "Unsqueeze": 2, ROTARY: 1}


@pytest.mark.parametrize(
    ("table", "sizes", "more", "last"),
    [
        ("B, 1, T, 8", (3, 1, 5, 8), ", int64[4] size", "Transpose"),
        ("T, 8", (5, 8), ", float[B, 2, T, 8] x", ROTARY),
        ("2, T, 8", (2, 5, 8), "", ROTARY),
    ],
)
def test_a_transpose_that_nothing_else_reads_follows_the_rotation(table, sizes, more, last):
    nodes = f"x = Transpose<perm=[0, 2, 1, 3]>(q) size = Shape(x) {ROTATE_HALF}"
    original = graph(nodes, table, "float[B, T, 2, 8] q", more)
    result = fuse(original, feed(*sizes, q=normal(3, 5, 2, 8)), tolerance=0)
    assert [node.op_type for node in result.model.graph.node if "y" in node.output] == [last]
    assert (operators(result.model)["Transpose"], operators(result.model)[ROTARY]) == (1, 1)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_standard_node_is_taken_over_for_a_chip_or_behind_a_transpose(interleaved):
    node = f"y = RotaryEmbedding<interleaved={interleaved}>(x, cos, sin, at)"
    alone = graph(node, "9, 4", "float[B, 2, T, 8] x, int64[B, T] at", opset=23)
    assert "one kernel already" in declined(alone)
    inputs = feed(9, 4, x=normal(2, 2, 3, 8), at=np.array([[0, 8, 2], [5, 5, 1]]))
    assert operators(fuse(alone, inputs, target="Ascend950PR_9579").model)[ROTARY] == 1
    nodes = f"x = Transpose<perm=[0, 2, 1, 3]>(q) {node}"
    original = graph(nodes, "9, 4", "float[B, T, 2, 8] q, int64[B, T] at", opset=23)
    result = fuse(original, feed(9, 4, q=normal(2, 3, 2, 8), at=np.array([[0, 8, 2], [5, 5, 1]])))
    assert operators(result.model)[ROTARY] == 1


@pytest.mark.parametrize(
    ("nodes", "table", "more", "reason"),
    [
        (f"{HALVES} n = Neg(a) t = Concat<axis=-1>(b, n) {SUM}", "T, 8", "", "turn into (-b, a)"),
        (f"{NEIGHBOURS} {PRODUCTS} y = Concat<axis=-1>(f, g)", "T, 4", "", "turn into (-b, a)"),
        (ROTATE_HALF, "S, 8", "", "not proven to fit"),
        (ROTATE_HALF, "T, 1", "", "not proven to fit"),
        (ROTATE_HALF, "T, 8", ", float[B, 2, T, 8] t", "also a graph output"),
    ],
)
def test_near_misses(nodes, table, more, reason):
    assert reason in declined(graph(nodes, table, more=more), passes="rotary")


def test_an_attention_takes_in_the_transpose_that_moved():
    attention = "keys = Transpose<perm=[0, 1, 3, 2]>(r) s = MatMul(r, keys) p = Softmax(s) y = MatMul(p, v4)"
    rotation = ROTATE_HALF.replace("y = Add", "r = Add")
    nodes = f"x = Transpose<perm=[0, 2, 1, 3]>(q) {rotation} {attention}"
    original = graph(nodes, x="float[B, T, 2, 8] q, float[B, 2, T, 8] v4")
    result = fuse(original, feed(5, 8, q=normal(3, 5, 2, 8), v4=normal(3, 2, 5, 8)))
    assert operators(result.model) == {"Unsqueeze": 2, ROTARY: 1, "Attention": 1}
