"""The pass `attention`, against the unfused graph."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import opfuse
from opfuse.core import io
from opfuse.core.graph.facts import shape_of
from opfuse.core.inference import infer
from support import assert_close, attributes, declined, fuse, fused_nodes, model, normal, operators

SIZES = {"B": 2, "S": 5, "T": 7, "P": 3}
LOWEST = np.finfo(np.float32).min
INPUTS = {
    "q": "float[B, 4, S, 8]",
    "k": "float[B, 4, T, 8]",
    "v": "float[B, 4, T, 6]",
    "bias": "float[4, S, T]",
    "keep": "bool[B, 1, S, T]",
}
WEIGHTS = {
    "c": np.float32(0.4),
    "cap": np.float32(1.5),
    "zero": np.float32(0),
    "one": np.float32(1),
    "lowest": LOWEST,
    "never": np.float32(-np.inf),
    **{f"i{number}": np.int64(number) for number in range(4)},
    **{f"n{number}": [number] for number in (0, 1, 2, 3, 4, 6, 8, 32)},
    "rest": [-1],
}
PRODUCT = "kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt) "
FINISH = " p = Softmax<axis = 3>(a) y = MatMul(p, v)"
MEASURE = """qs = Shape(q) ks = Shape(k) b = Gather(qs, n0) ns = Gather(qs, n1) nt = Gather(ks, n1)
    bh = Mul(b, n4) """
PROJECTED = {"q": "float[B, S, 32]", "k": "float[B, T, 32]", "v": "float[B, T, 32]"}


def reshape(result, source, *sizes):
    return f" {result}_to = Concat<axis = 0>({', '.join(sizes)}) {result} = Reshape({source}, {result}_to) "


def split_heads(name, length, heads="n4"):
    flat = reshape(f"{name}4", name, "b", length, heads, "n8")
    return f"{flat} {name}h = Transpose<perm = [0, 2, 1, 3]>({name}4) "


def site(body, opset=17, outputs="float[?, ?, ?, ?] y", weights=(), **inputs):
    """Only the inputs and weights that the body names are kept."""
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    given = {name: kind for name, kind in (INPUTS | inputs).items() if name in words}
    stored = {name: array for name, array in (WEIGHTS | dict(weights)).items() if name in words}
    signature = ", ".join(f"{kind} {name}" for name, kind in given.items())
    return model(f"({signature}) => ({outputs}) {{ {body} }}", opset=opset, **stored)


def feed(proto, **sizes):
    """The second query of a boolean mask sees no key."""
    arrays = {}
    for seed, each in enumerate(proto.graph.input):
        tensor = each.type.tensor_type
        shape = [(SIZES | sizes).get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
        array = normal(*shape, seed=seed, dtype=np.float16 if tensor.elem_type == 10 else np.float32)
        if tensor.elem_type == 9:
            array = array > -0.5
            array[..., 1:2, :] = False
        arrays[each.name] = array
    return arrays


def fused(original, *feeds, tolerance=1e-5):
    """The one Attention node's attributes, and the counts of the other nodes."""
    result = fuse(original, feed(original), *feeds, tolerance=tolerance).model
    [node] = [each for each in fused_nodes(result) if each.op_type == "Attention"]
    left = operators(result)
    assert not left["Softmax"] + left["MatMul"] + left["Einsum"] + left["Exp"]
    settings = {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in attributes(node).items()
    }
    return settings, left


def assert_same_where_it_ran(original):
    """For every mix of empty and single sizes. ONNX Runtime refuses some of them in the original."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    before = onnxruntime.InferenceSession(original.SerializeToString(), options)
    after = opfuse.InferenceSession(opfuse.optimize(original, verify=False).model)
    ran = 0
    for sizes in itertools.product((0, 1, 2), repeat=3):
        arrays = feed(original, **dict(zip("BST", sizes, strict=True)))
        try:
            [want] = before.run(None, arrays)
        except Exception:
            continue
        [got] = after.run(None, arrays)
        ran += 1
        assert_close(got, want if sizes[2] else np.zeros_like(want))
    assert ran >= 8


SCORES = {
    "no scale": "a = Identity(s)",
    "Mul": "a = Mul(c, s)",
    "Div": "a = Div(s, c)",
    "a scale that Scale would take": "m = Mul(s, c) a = Add(m, bias)",
    "the bias first": "a = Add(bias, s)",
    "a bias that is subtracted": "a = Sub(s, bias)",
    "two biases": "m = Add(s, bias) w = Where(keep, zero, lowest) a = Add(m, w)",
    "added -inf": "w = Where(keep, zero, never) a = Add(s, w)",
    "Where": "a = Where(keep, s, lowest)",
    "Where with -inf": "a = Where(keep, s, never)",
    "Where the other way": "a = Where(keep, lowest, s)",
    "Where of a Not": "hide = Not(keep) a = Where(hide, c, s)",
    "a bias on each side of a Where": "m = Add(s, bias) w = Where(keep, m, c) a = Add(w, bias)",
    "a scale behind the masks": "m = Add(s, bias) w = Where(keep, m, cap) a = Mul(w, c)",
    "scales that take the lowest float to -inf": "w = Where(keep, s, lowest) m = Mul(w, cap) a = Mul(m, c)",
    "a cap": "d = Div(s, cap) t = Tanh(d) m = Mul(t, cap) a = Add(m, bias)",
    "a cap with another factor": "t = Tanh(s) minus = Neg(cap) a = Mul(t, minus)",
    "a scale from a Shape": "n = Shape(q) d = Gather(n, i2) f = Cast<to = 1>(d) r = Sqrt(f) a = Div(s, r)",
    "a scale for each head and query": "r = ReduceMean<axes = [2]>(bias) a = Mul(s, r)",
    "the maximum taken off": "m = ReduceMax<axes = [-1]>(s) a = Sub(s, m)",
}


@pytest.mark.parametrize("name", SCORES)
def test_what_happens_to_the_scores(name):
    _, left = fused(site(PRODUCT + SCORES[name] + FINISH))
    assert left["Transpose"] == left["Scale"] == 0


@pytest.mark.parametrize(
    ("opset", "softmax"),
    [
        (11, "p = Softmax<axis = 3>(a)"),
        (11, "n = Shape(a) f = Flatten<axis = 3>(a) e = Softmax(f) p = Reshape(e, n)"),
        (11, "e = Softmax<axis = 3>(a) p = Dropout(e)"),
        (17, "e = Softmax(a) d = Dropout(e, c) p = Identity(d)"),
        (17, "e = Softmax(a) nan = IsNaN(e) p = Where(nan, zero, e)"),
        (17, "m = ReduceMax<axes = [3]>(a) d = Sub(a, m) e = Exp(d) t = ReduceSum(e, n3) p = Div(e, t)"),
    ],
)
def test_spellings_of_the_softmax(opset, softmax):
    body = f"{PRODUCT} w = Where(keep, zero, never) a = Add(s, w) {softmax} y = MatMul(p, v)"
    settings, _ = fused(site(body, opset))
    assert settings["nan_to_zero"] == ("IsNaN" in softmax)


def test_a_root_of_the_scale_on_query_and_key():
    body = "kt = Transpose<perm = [0, 1, 3, 2]>(k) qc = Mul(q, c) kc = Mul(kt, c) a = MatMul(qc, kc)"
    settings, left = fused(site(body + FINISH))
    assert settings["scale"] == pytest.approx(0.16)
    assert left == {"Attention": 1}


def test_a_run_time_scale_moves_from_the_key_to_the_query():
    body = "kt = Transpose<perm = [0, 1, 3, 2]>(k) kc = Div(kt, r) a = MatMul(q, kc)"
    assert fused(site(body + FINISH, r="float[1]"))[1]["Transpose"] == 0


def test_float16_with_a_float32_softmax():
    halves = {name: INPUTS[name].replace("float", "float16") for name in ("q", "k", "v", "bias")}
    body = (
        "w = Cast<to = 1>(s) wide = Cast<to = 1>(bias) a = Add(w, wide) e = Softmax(a) p = Cast<to = 10>(e)"
    )
    original = site(f"{PRODUCT} {body} y = MatMul(p, v)", outputs="float16[B, 4, S, 6] y", **halves)
    assert fused(original, tolerance=5e-3)[1] == {"Attention": 1}


@pytest.mark.parametrize(
    ("first", "second", "shapes", "layout"),
    [
        ("bhid,bhjd->bhij", "bhij,bhjd->bhid", ("B, 4, S, 8", "B, 4, T, 8", "B, 4, T, 6"), "BNSD"),
        ("...id,...jd->...ij", "...ij,...jd->...id", ("B, 4, S, 8", "B, 4, T, 8", "B, 4, T, 6"), "BNSD"),
        ("bihd,bjhd->bhij", "bhij,bjhd->bihd", ("B, S, 4, 8", "B, T, 4, 8", "B, T, 4, 6"), "BSND"),
        ("bhid,bjd->bhij", "bhij,bjd->bhid", ("B, 4, S, 8", "B, T, 8", "B, T, 6"), "BNSD"),
        ("bhdi,bhdj->bhij", "bhij,bhdj->bhdi", ("B, 4, 8, T", "B, 4, 8, T", "B, 4, 6, T"), "BNSD"),
        ("bhjd,bhid->bhij", "bhij,bhjd->bhid", ("B, 4, S, 8", "B, 4, T, 8", "B, 4, S, 6"), "BNSD"),
    ],
)
def test_einsum(first, second, shapes, layout):
    body = f'a = Einsum<equation = "{first}">(q, k) p = Softmax(a) y = Einsum<equation = "{second}">(p, v)'
    settings, _ = fused(
        site(body, **{name: f"float[{shape}]" for name, shape in zip("qkv", shapes, strict=True)})
    )
    assert settings["query_layout"] == settings["output_layout"] == layout


@pytest.mark.parametrize("leading", ["", "B, ", "B, 2, 3, "])
def test_other_ranks(leading):
    rank = 2 + leading.count(",")
    order = [*range(rank - 2), rank - 1, rank - 2]
    body = f"kt = Transpose<perm = {order}>(k) s = MatMul(q, kt) a = Add(s, bias) p = Softmax(a) y = MatMul(p, v)"
    shapes = {"q": "S, 8", "k": "T, 8", "v": "T, 6"}
    inputs = {name: f"float[{leading}{shape}]" for name, shape in shapes.items()}
    bias = "float[2, 1, S, T]" if rank == 5 else "float[S, T]"
    original = site(body, outputs=f"float[{leading}S, 6] y", bias=bias, **inputs)
    fused(original)
    assert_same_where_it_ran(original)


def test_the_value_may_come_first():
    body = "p = Softmax(s) pt = Transpose<perm = [0, 1, 3, 2]>(p) y = MatMul(v, pt)"
    fused(site(PRODUCT + body, q="float[B, 4, 64, 8]", v="float[B, 4, 6, T]"))


@pytest.mark.parametrize("queries", ["S", 1])
def test_a_transposed_cache_is_not_copied_for_few_queries(queries):
    original = site("a = MatMul(q, k)" + FINISH, q=f"float[B, 4, {queries}, 8]", k="float[B, 4, 8, T]")
    assert "would need a Transpose" in declined(original)


HEADS = MEASURE + split_heads("q", "ns") + split_heads("k", "nt") + split_heads("v", "nt")
MERGE = " yt = Transpose<perm = [0, 2, 1, 3]>(o) " + reshape("y", "yt", "b", "ns", "n32")
SHARED_AXIS = (
    reshape("q3", "qh", "bh", "ns", "n8")
    + reshape("k3", "kh", "bh", "nt", "n8")
    + reshape("v3", "vh", "bh", "nt", "n8")
    + "kt = Transpose<perm = [0, 2, 1]>(k3) s = MatMul(q3, kt)"
)
UNSHARE = " p = Softmax<axis = 2>(a) o3 = MatMul(p, v3) " + reshape("o", "o3", "b", "n4", "ns", "n8")
FOUR_AXES = " a = MatMul(qh, kt) p = Softmax<axis = 3>(a) o = MatMul(p, vh) "
LAYERS = {
    "one Transpose": "kt = Transpose<perm = [0, 2, 3, 1]>(k4)" + FOUR_AXES,
    "Reshape, Transpose, Reshape": reshape("k3", "kh", "rest", "nt", "n8")
    + "k3t = Transpose<perm = [0, 2, 1]>(k3)"
    + reshape("kt", "k3t", "b", "n4", "n8", "nt")
    + FOUR_AXES,
    "batch and heads in one axis": SHARED_AXIS + " a = Mul(s, c)" + UNSHARE,
    "a mask between two Reshapes": SHARED_AXIS
    + reshape("s4", "s", "b", "n4", "ns", "nt")
    + "m = Where(keep, s4, lowest)"
    + reshape("a", "m", "bh", "ns", "nt")
    + UNSHARE,
}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", LAYERS)
def test_the_projections_layout_is_read_and_written(name, opset):
    heads = HEADS.replace("kh = Transpose<perm = [0, 2, 1, 3]>(k4)", "") if name == "one Transpose" else HEADS
    original = site(heads + LAYERS[name] + MERGE, opset, "float[?, ?, ?] y", **PROJECTED)
    settings, left = fused(original)
    assert {settings[f"{each}_layout"] for each in ("query", "key", "value", "output")} == {"BSND"}
    assert left["Transpose"] == 0
    assert_same_where_it_ran(original)


def test_reshapes_with_allowzero_and_a_rest():
    middle = reshape("s4", "s", "b", "n4", "ns", "rest") + "m = Where(keep, s4, lowest)"
    body = HEADS + SHARED_AXIS + middle + reshape("a", "m", "bh", "ns", "rest") + UNSHARE + MERGE
    original = site(body.replace("Reshape(", "Reshape<allowzero = 1>("), 17, "float[?, ?, ?] y", **PROJECTED)
    assert fused(original)[1]["Transpose"] == 0
    assert_same_where_it_ran(original)


def grouped(key_axis, value_axis, repeat="Expand"):
    """Two key heads for four query heads. Axis 2 repeats each, and axis 1 repeats the pair."""
    body = "ks = Shape(k) b = Gather(ks, n0) nt = Gather(ks, n2) "
    for name, axis in ("k", key_axis), ("v", value_axis):
        times = ["n1"] * 5
        times[axis] = "n2"
        body += f"""{name}5 = Unsqueeze({name}, n{axis}) {name}n = Concat<axis = 0>({", ".join(times)})
            {name}e = {repeat}({name}5, {name}n) {reshape(f"{name}r", f"{name}e", "b", "n4", "nt", "n8")}"""
    body += "kt = Transpose<perm = [0, 1, 3, 2]>(kr) a = MatMul(q, kt) p = Softmax(a) y = MatMul(p, vr)"
    return site(body, k="float[B, 2, T, 8]", v="float[B, 2, T, 8]")


@pytest.mark.parametrize("repeat", ["Expand", "Tile"])
def test_grouped_heads_are_not_copied(repeat):
    settings, left = fused(grouped(2, 2, repeat))
    assert (settings["heads_per_key"], left[repeat]) == (2, 0)
    assert_same_where_it_ran(grouped(2, 2, repeat))


@pytest.mark.parametrize("axes", [(1, 1), (2, 1)])
def test_heads_repeated_in_another_order_stay_repeated(axes):
    settings, left = fused(grouped(*axes))
    assert (settings["heads_per_key"], left["Expand"]) == (1, 2)


def test_shape_readers_keep_nothing_alive():
    body = "n = Shape(s) wide = Expand(keep, n) a = Where(wide, s, lowest) sizes = Shape(kt) more = Shape(a)"
    original = site(PRODUCT + body + FINISH, outputs="float[?, ?, ?, ?] y, int64[4] sizes, int64[4] more")
    _, left = fused(original)
    assert left["Transpose"] == left["Expand"] == 0


LENGTHS = """qs = Shape(q) ks = Shape(k) ns = Gather(qs, i2) nt = Gather(ks, i2) past = Sub(nt, ns)
    size = Shape<start = 2>(s) all = Range(i0, ns, i1) rows = Unsqueeze(all, n1) columns = Range(i0, nt, i1) """
TRIANGLES = {
    "f = Expand(never, size) w = Trilu(f, i1)": "top_left",
    "f = Expand(one, size) t = Trilu<upper = 0>(f) e = Equal(t, zero) w = Where(e, never, zero)": "top_left",
    "f = Expand(never, size) d = Add(past, i1) w = Trilu(f, d)": "bottom_right",
    "e = LessOrEqual(columns, rows) w = Where(e, zero, never)": "top_left",
    "r = Add(rows, past) e = Less(r, columns) w = Where(e, never, zero)": "bottom_right",
    "e = Less(columns, rows) w = Where(e, zero, never)": "none",
    "e = LessOrEqual(rows, columns) w = Where(e, zero, never)": "none",
    "e = LessOrEqual(columns, rows) w = Where(e, zero, lowest)": "none",
    "e = LessOrEqual(columns, rows) both = And(e, keep) w = Where(both, zero, never)": "none",
    "f = Expand(never, size) w = Trilu(f, i2)": "none",
}


@pytest.mark.parametrize("mask", TRIANGLES)
def test_only_a_proven_triangle_of_infinities_is_causal(mask):
    original = site(f"{PRODUCT} {LENGTHS} {mask} a = Add(s, w) {FINISH}")
    assert fused(original, feed(original, S=7, T=4))[0]["causal"] == TRIANGLES[mask]


@pytest.mark.parametrize(("bound", "masks"), [("i0", 0), ("i1", 1)])
def test_a_mask_that_hides_nothing_goes(bound, masks):
    mask = f"e = GreaterOrEqual(rows, {bound}) wide = Expand(e, size) w = Where(wide, zero, lowest)"
    assert fused(site(f"{PRODUCT} {LENGTHS} {mask} a = Add(s, w) {FINISH}"))[1]["Where"] == masks


def test_a_site_in_a_branch_reads_the_graph_around_it():
    branch = "then () => (float[?, ?, ?, ?] o) { a = MatMul(q, kt) p = Softmax(a) o = MatMul(p, v) }"
    other = "other () => (float[?, ?, ?, ?] z) { z = Neg(v) }"
    body = f"""kt = Transpose<perm = [0, 1, 3, 2]>(k) sizes = Shape(kt) yes = Cast<to = 9>(one)
        y = If<then_branch = {branch}, else_branch = {other}>(yes)"""
    fused(site(body, outputs="float[?, ?, ?, ?] y, int64[4] sizes"))


def test_a_declared_name_for_a_computed_length_is_seen_through():
    body = f"""n = Shape(x) b = Gather(n, n0) l = Gather(n, n1) half = Div(l, n2)
        pairs = Concat<axis = 0>(b, half, n4, n8)
        wide = Expand(bias, pairs) {reshape("q4", "wide", "b", "half", "rest", "n8")}
        qh = Transpose<perm = [0, 2, 1, 3]>(q4) kt = Transpose<perm = [0, 2, 3, 1]>(q4)
        a = MatMul(qh, kt) p = Softmax(a) y = MatMul(p, qh)"""
    original = site(body, x="float[B, T]", bias="float[4, 8]")
    original.graph.value_info.append(onnx.helper.make_tensor_value_info("wide", 1, ["B", "T//2", 4, 8]))
    loaded = io.load(original)
    infer(loaded)
    assert shape_of(loaded.graph.outputs[0])[1] == 4
    fused(original)


def test_a_declared_name_means_nothing_in_the_other_branch():
    halved = "one () => (float[?] o) { half = Div(n, n2) w = Expand(c, half) o = Neg(w) }"
    found = "two () => (float[?] z) { some = Greater(x, c) w2 = Compress(x, some) z = Neg(w2) }"
    for then, other in (halved, found), (found, halved):
        body = f"n = Shape(x) y = If<then_branch = {then}, else_branch = {other}>(keep)"
        original = site(body, outputs="float[?] y", x="float[T]", keep="bool")
        for branch in original.graph.node[-1].attribute:
            name = branch.g.node[1].output[0]
            branch.g.value_info.append(onnx.helper.make_tensor_value_info(name, 1, ["u0"]))
        loaded = io.load(original)
        infer(loaded)
        first, second = (shape_of(each.value[1].outputs[0]) for each in loaded.graph[-1].attributes.values())
        assert first != second


@pytest.mark.parametrize(("then", "causal"), [("Identity(m)", "top_left"), ("Where(keep, m, c)", "none")])
def test_a_stored_triangle(then, causal):
    shapes = {name: kind.replace("S", "5").replace("T", "7") for name, kind in INPUTS.items()}
    triangle = np.triu(np.full((5, 7), -np.inf, np.float32), 1)
    original = site(f"{PRODUCT} m = Add(s, w) a = {then} {FINISH}", weights={"w": triangle}, **shapes)
    assert fused(original)[0]["causal"] == causal


@pytest.mark.parametrize("shape", [(20, 7), (7, 5), (140,)])
def test_a_triangle_on_reshaped_scores_is_not_causal(shape):
    shapes = {"q": "float[1, 4, 5, 8]", "k": "float[1, 4, 7, 8]", "v": "float[1, 4, 7, 6]"}
    triangle = np.triu(np.full(np.atleast_2d(np.empty(shape)).shape, -np.inf, np.float32), 1).reshape(shape)
    weights = {"w": triangle, "to": [-1, *shape] if shape[1:] else [-1], "back": [1, 4, 5, 7]}
    body = f"{PRODUCT} f = Reshape(s, to) m = Add(f, w) a = Reshape(m, back) {FINISH}"
    assert "not proven to keep" in declined(site(body, weights=weights, **shapes), passes=["attention"])


def test_a_triangle_that_a_bias_may_widen_stays_data():
    body = f"{PRODUCT} size = Shape<start = 2>(s) f = Expand(never, size) w = Trilu(f, i1) m = Add(s, w)"
    original = site(f"{body} a = Add(m, bias) {FINISH}", bias="float[P, T]")
    result = fuse(original, feed(original, S=1)).model
    assert attributes(fused_nodes(result)[0])["causal"] == b"none"


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("p = Softmax<axis = 2>(s)", "last axis"),
        ("a = Relu(s) p = Softmax(a)", "no step like the Relu before"),
        ("a = Sub(bias, s) p = Softmax(a)", "no step like the Sub before"),
        ("m = Add(s, bias) a = Tanh(m) p = Softmax(a)", "no step like the Tanh before"),
        ("e = Softmax(s) p = Mul(e, bias)", "no step like the Mul after"),
        ("e = Softmax(s) nan = IsNaN(e) p = Where(nan, one, e)", "no step like the Where after"),
        ("e = Softmax(s) yes = Cast<to = 9>(one) p = Dropout(e, c, yes)", "training mode"),
        ("a = Mul(s, bias) p = Softmax(a)", "cannot be moved onto the query"),
        ("m = Add(s, bias) r = ReduceMax(bias) a = Mul(m, r) p = Softmax(a)", "follows a mask"),
        ("m = Add(s, bias) n = Mul(m, cap) a = Mul(n, c) p = Softmax(a)", "a scale follows a bias and"),
        ("m = Add(s, bias) n = Add(m, bias) a = Mul(n, c) p = Softmax(a)", "a scale follows a bias and"),
        ("a = Where(keep, s, bias) p = Softmax(a)", "one constant number"),
        ("h = Cast<to = 10>(s) a = Cast<to = 1>(h) p = Softmax(a)", "rounded"),
        ("m = Add(s, bias) n = Add(m, bias) a = Add(n, bias) p = Softmax(a)", "more biases"),
        (
            f"n = Shape(s) {reshape('f', 's', 'n0', 'n0', 'rest')} e = Softmax(f) p = Reshape(e, n)",
            "not proven",
        ),
    ],
)
def test_a_near_miss_is_declined(middle, reason):
    assert reason in declined(site(f"{PRODUCT} {middle} y = MatMul(p, v)"), passes=["attention"])


@pytest.mark.parametrize(("other", "reason"), [("p", "a graph output"), ("z", "read by Neg")])
def test_scores_that_are_needed_elsewhere_stay(other, reason):
    body = PRODUCT + "a = Mul(s, c)" + FINISH + " z = Neg(s)" * (other == "z")
    assert reason in declined(site(body, outputs=f"float[?, ?, ?, ?] y, float[?, ?, ?, ?] {other}"))


def test_an_unknown_rank_is_declined():
    original = site("a = MatMul(q, k) p = Softmax(a) y = MatMul(p, v)", q="float[]", outputs="float[] y")
    assert "rank of the query is unknown" in declined(original)


@pytest.mark.parametrize("body", [PRODUCT + "y = Softmax(s)", "a = MatMul(q, w)" + FINISH])
def test_another_softmax_gets_no_finding(body):
    assert not declined(site(body, weights={"w": normal(8, 7)}), passes=["attention"])


GROUPED = {"k": "float[B, 2, T, 8]", "v": "float[B, 2, T, 6]"}
FLAT = {
    "q": "float[B, S, 32]",
    "k": "float[B, T, 16]",
    "v": "float[B, T, 12]",
    "outputs": "float[B, S, 24] y",
}


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("Attention(q, k, v)", {}),
        ("Attention<is_causal = 1, scale = 0.7>(q, k, v)", GROUPED),
        ("Attention<softcap = 1.5>(q, k, v, keep)", GROUPED),
        ("Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, v, keep)", FLAT),
    ],
)
def test_the_standard_node(node, inputs, opset):
    fused(site(f"y = {node}", opset, **inputs))


def test_the_standard_node_takes_its_transposes_along():
    original = site(HEADS + "o = Attention(qh, kh, vh)" + MERGE, 23, "float[?, ?, ?] y", **PROJECTED)
    assert fused(original)[1]["Transpose"] == 0


def test_the_standard_node_keeps_zeros_for_hidden_rows_and_nan_for_others():
    original = site("y = Attention<softcap = 2.0>(q, k, v, bias)", 23, bias="float[S, T]")
    arrays = feed(original)
    arrays["bias"][0], arrays["bias"][1], arrays["bias"][2, 1:] = LOWEST, -np.inf, LOWEST
    arrays["q"][0, 0, 3] = arrays["k"][1, 1, 2] = arrays["v"][1, 2, 2, 0] = np.nan
    fused(original, arrays)


@pytest.mark.parametrize("inputs", [GROUPED, FLAT])
def test_the_standard_node_with_a_past(inputs):
    heads = ", q_num_heads = 4, kv_num_heads = 2" * (inputs is FLAT)
    inputs = {"outputs": "float[B, 4, S, 6] y"} | {
        name: kind.replace("T", "S") for name, kind in inputs.items()
    }
    inputs["outputs"] += ", float[B, 2, ?, 8] keys, float[B, 2, ?, 6] values"
    body = f'y, keys, values = Attention<is_causal = 1{heads}>(q, k, v, "", pk, pv)'
    settings, left = fused(site(body, 23, pk="float[B, 2, P, 8]", pv="float[B, 2, P, 6]", **inputs))
    assert (settings["causal"], left["Concat"]) == ("bottom_right", 2)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('z, "", "", y = Attention(q, k, v)', "also gives its scores"),
        ("y = Attention<is_causal = 1>(q, k, v, keep)", "both a mask and is_causal"),
        ('y, ks, vs = Attention<is_causal = 1>(q, k, v, "", k, v)', "may differ in number"),
        ("y = Attention<scale = -0.5>(q, k, v)", "not positive"),
        ("y = Attention(q, k, v, short)", "as long as the keys"),
    ],
)
def test_a_standard_node_that_does_more_is_declined(body, reason):
    assert reason in declined(site(body, 24, short="bool[S, P]"))
