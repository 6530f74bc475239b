import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from opfuse.ascend.folding import fold, sweeps
from opfuse.core import io
from opfuse.core.inference import infer
from opfuse.core.io.blobs import DeferredTensor
from support import assert_close, model, normal, operators


def run(proto, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def folded(original, *feeds, tolerance=0.0):
    """The folded model, which is valid and has the original's interface and results."""
    loaded = io.load(original)
    infer(loaded)
    fold(loaded)
    result = io.serialize(loaded).to_proto()
    onnx.checker.check_model(result)
    assert [each.name for each in result.graph.input] == [each.name for each in original.graph.input]
    assert list(result.graph.output) == list(original.graph.output)
    for feed in feeds:
        for got, want in zip(run(result, feed), run(original, feed), strict=True):
            assert_close(got, want, tolerance)
    return result


def xs(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


def ints(**lists):
    return {name: np.array(each, np.int64) for name, each in lists.items()}


HEADS = """(float[{0}, {1}, 8] x) => (float[A, B, 2, 4] y) {{
    shape = Shape(x)  lead = Slice(shape, zero, two)  target = Concat<axis = 0>(lead, rest)
    y = Reshape(x, target) }}"""


@pytest.mark.parametrize(
    ("sizes", "shapes"), [((3, 5), [(3, 5, 8)]), (("b", "s"), [(3, 5, 8), (0, 5, 8), (2, 0, 8)])]
)
def test_a_computed_target_becomes_a_constant(sizes, shapes):
    original = model(HEADS.format(*sizes), **ints(zero=[0], two=[2], rest=[2, 4]))
    assert operators(folded(original, *xs(*shapes))) == {"Reshape": 1}


def test_a_size_that_varies_is_still_computed():
    text = """(float[n, 4] x) => (int64 rows, int64 columns) {
        shape = Shape(x)  rows = Gather(shape, zero)  columns = Gather(shape, one) }"""
    result = folded(model(text, **ints(zero=0, one=1)), *xs((3, 4), (7, 4)))
    assert operators(result) == {"Shape": 1, "Gather": 1, "Constant": 1}


def test_a_folded_constant_settles_the_shapes_behind_it():
    steps = "".join(
        f"""s{i} = Shape(v{i})  t{i} = Tile(s{i}, one)  w{i} = ReduceMax(t{i})
        v{i + 1} = Expand(first, w{i})"""
        for i in range(20)
    )
    text = f"(float[3] v0) => (float[3] y) {{ first = ReduceMax(v0) {steps} y = Neg(v20) }}"
    result = folded(model(text, **ints(one=[1])), {"v0": normal(3)})
    assert operators(result) == {"ReduceMax": 1, "Expand": 1, "Neg": 1}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_table_of_positions_is_stored(dtype):
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    text = f"""({name}[100] x) => ({name}[100] y) {{
        steps = Range(start, end, step)  cast = CastLike(steps, x)  angles = Mul(cast, rate)
        table = Sin(angles)  y = Add(x, table) }}"""
    bounds = {"start": np.float32(0), "end": np.float32(50), "step": np.float32(0.5)}
    original = model(text, rate=dtype(0.25), **bounds)
    result = folded(original, {"x": normal(100, dtype=dtype)}, tolerance=4 * np.finfo(dtype).eps)
    assert operators(result) == {"Add": 1}


def test_a_discarded_cast_of_infinity_does_not_stop_folding():
    text = """(int64[100] x) => (int64[100] y) {
        logs = Log(w)  buckets = Cast<to = 7>(logs)  near = Less(w, one)
        chosen = Where(near, zero, buckets)  y = Add(x, chosen) }"""
    original = model(text, w=np.arange(100, dtype=np.float32), one=np.float32(1), **ints(zero=0))
    assert operators(folded(original, {"x": np.arange(100)})) == {"Add": 1}


@pytest.mark.parametrize(
    "node",
    [
        "c = Expand(one, shape)",
        "c = ConstantOfShape(shape)",
        "c = Tile(one, shape)",
        "r = Range(start, end, step)  c = Reshape(r, shape)",
        "c = Cast<to = 1>(narrow)",
        "c = DequantizeLinear(narrow, scale)",
    ],
)
def test_weights_do_not_grow(node):
    weights = {
        "one": np.ones((1, 1), np.float32),
        "narrow": np.ones((256, 256), np.int8),
        **{
            name: np.float32(each) for name, each in {"start": 0, "end": 65536, "step": 1, "scale": 2}.items()
        },
        **ints(shape=[256, 256]),
    }
    used = {name: each for name, each in weights.items() if name in node}
    original = model(f"(float[256] x) => (float[256, 256] y) {{ {node}  y = Add(x, c) }}", **used)
    assert operators(folded(original, *xs((256,)))) == operators(original)


def test_a_small_result_is_stored_although_the_steps_to_it_are_large():
    text = """(float[300] x) => (float[300] y) {
        ones = Expand(one, shape)  upper = Trilu(ones)  counts = ReduceSum<keepdims = 0>(upper, axes)
        y = Add(x, counts) }"""
    original = model(text, one=np.float32(1), **ints(shape=[300, 300], axes=[0]))
    result = folded(original, *xs((300,)))
    assert operators(result) == {"Add": 1}
    assert result.ByteSize() < 2000


def test_the_mean_of_nothing_is_left_to_the_runtime():
    text = "(float[3] x) => (float[3] y) { mean = ReduceMean(empty)  y = Add(x, mean) }"
    assert "ReduceMean" in operators(folded(model(text, empty=normal(0)), *xs((3,))))


def test_a_product_that_overflows_is_left_to_the_runtime():
    text = "(int64[1] x) => (int64[1] y) { product = ReduceProd(w)  y = Max(x, product) }"
    assert "ReduceProd" in operators(folded(model(text, **ints(w=[2**62, 4])), ints(x=[1])))


def test_stale_declarations_are_not_believed():
    text = """(float[n] x) => (int64[2] y) <float[3] alias, int64[1, 3] found> {
        alias = Identity(x)  found = NonZero(alias)  y = Shape(found) }"""
    assert operators(folded(model(text), *xs((3,)))) == {"NonZero": 1, "Shape": 1}


def test_many_small_tables_share_one_allowance():
    steps = "".join(f"c{i} = Expand(w{i}, shape)  v{i + 1} = Add(v{i}, c{i}) " for i in range(40))
    weights = {f"w{i}": np.float32(i) for i in range(40)}
    original = model(f"(float[4096] v0) => (float[4096] v40) {{ {steps} }}", **weights, **ints(shape=[4096]))
    assert 0 < folded(original, {"v0": normal(4096)}).ByteSize() - original.ByteSize() < 70_000


def test_a_shared_weight_is_not_stored_twice():
    text = "(float[16, 16] x) => (float[16, 16] y) { t = Transpose(w)  h = MatMul(x, w)  y = MatMul(h, t) }"
    result = folded(model(text, w=normal(16, 16)), *xs((16, 16)), tolerance=1e-5)
    assert [each.name for each in result.graph.initializer] == ["w"]


def test_large_weights_are_rearranged_without_being_read(tmp_path, monkeypatch):
    text = """(float[2, 512] x) => (float[2, 512] y) {
        a = Slice(w, zero, half)  b = Slice(w, half, end)  t = Transpose(a)  u = Reshape(b, shape)
        h = MatMul(x, t)  y = MatMul(h, u) }"""
    original = model(text, w=normal(1024, 512), **ints(zero=[0], half=[512], end=[1024], shape=[512, -1]))
    onnx.save(original, tmp_path / "model.onnx")
    loaded = io.load(tmp_path / "model.onnx")
    infer(loaded)
    with monkeypatch.context() as patch:
        patch.setattr(DeferredTensor, "tobytes", lambda _: pytest.fail("a weight was read"))
        fold(loaded)
    result = io.serialize(loaded).to_proto()
    assert operators(result) == {"MatMul": 2}
    assert result.ByteSize() <= original.ByteSize()
    [feed] = xs((2, 512))
    assert_close(run(result, feed)[0], run(original, feed)[0], 1e-2)


def test_random_nodes_are_neither_folded_nor_merged():
    text = """(float[4] x) => (float[4] y) {
        a = RandomNormalLike(w)  b = RandomNormalLike(w)  y = Sum(x, a, b) }"""
    assert operators(folded(model(text, w=normal(4)))) == {"RandomNormalLike": 2, "Sum": 1}


def test_an_initializer_that_a_caller_may_override_stays():
    text = "(float[4] x, float[4] w, float[4] unread) => (float[4] y) { n = Neg(w)  y = Sum(x, n, same) }"
    original = model(text, w=normal(4), same=normal(4), unread=normal(4))
    folded(original, *xs((4,)), {"x": normal(4), "w": normal(4, seed=1)})


@pytest.mark.parametrize("rows", [1, 2])
def test_an_if_with_a_known_condition_becomes_its_branch(rows):
    choice = """If(single) <
        then_branch = a () => (float[N, 3] r) <float k = {2.0}> { t = Mul(x, k)  r = Relu(t) },
        else_branch = b () => (float[N, 3] r) { t = Neg(x)  r = Identity(t) }>"""
    text = f"""(float[{rows}, 3] x) => (float[N, 3] y, float[N, 3] z) {{
        size = Size(x)  single = Equal(size, three)  y = {choice}  first = {choice}  z = Abs(first) }}"""
    result = folded(model(text, **ints(three=3)), *xs((rows, 3)))
    assert operators(result) == ({"Mul": 1, "Relu": 1, "Abs": 1} if rows == 1 else {"Neg": 1, "Abs": 1})


def test_subgraphs_are_folded():
    text = """(float[2, 3] x, int64 n) => (float[2, 3] y) {
        alias = Identity(x)  shape = Shape(x)
        y = Loop(n, , x) <body = step (int64 i, bool go, float[2, 3] v) => (bool more, float[2, 3] next) {
            more = Identity(go)  ones = Expand(one, shape)  same = Reshape(v, shape)
            next = Sum(same, ones, alias) }> }"""
    result = folded(model(text, one=np.float32(1)), {"x": normal(2, 3), "n": np.array(3)})
    assert operators(result) == {"Loop": 1, "Identity": 1, "Sum": 1}


def test_outputs_keep_their_names():
    text = """(float[3] x) => (float[3] a, float[3] b, float[3] c, float[3] d, float[3] e, float[3] f) {
        r = Relu(x)  a = Identity(r)  b = Identity(r)  c = Cast<to = 1>(x)  d = Neg(w)  e = Add(d, r)
        f = Identity(w)  dead = Exp(unread) }"""
    result = folded(model(text, w=normal(3), unread=normal(3, seed=1)), *xs((3,)))
    assert operators(result) == {"Relu": 1, "Identity": 2, "Constant": 2, "Add": 1}
    assert not result.graph.initializer


def test_equal_nodes_are_merged():
    text = """(float[n, 3] x) => (float[1, n, 3] y) {
        a = Unsqueeze(x, zero)  b = Unsqueeze(x, also_zero)
        c = Softmax<axis = 1>(a)  d = Softmax<axis = 1>(b)  e = Softmax<axis = 2>(b)  y = Sum(c, d, e) }"""
    result = folded(model(text, **ints(zero=[0], also_zero=[0])), *xs((2, 3)))
    assert operators(result) == {"Unsqueeze": 1, "Softmax": 2, "Sum": 1}


def test_casts_are_merged_only_where_no_value_changes():
    numbers = np.array([0, 1, -1, 0.4, 2.5, 200, 300, 2049, 70000.5, 2**24 + 1, 2**53 + 1, -(2**31)])
    dtypes = [getattr(TensorProto, name) for name in ("BOOL", "UINT8", "INT32", "INT64", "FLOAT16", "DOUBLE")]
    for first in dtypes:
        pairs = list(itertools.product(dtypes, dtypes))
        name = {each: TensorProto.DataType.Name(each).lower() for each in dtypes}
        outputs = ", ".join(f"{name[last]}[12] y{i}" for i, (_, last) in enumerate(pairs))
        nodes = "".join(
            f"m{i} = Cast<to = {middle}>(x)  y{i} = Cast<to = {last}>(m{i}) "
            for i, (middle, last) in enumerate(pairs)
        )
        result = folded(model(f"({name[first]}[12] x) => ({outputs}) {{ {nodes} }}"))
        as_numpy = onnx.helper.tensor_dtype_to_np_dtype
        with np.errstate(all="ignore"):
            values = {
                "x": numbers.astype(np.int64 if first == TensorProto.INT64 else float).astype(as_numpy(first))
            }
            for node in result.graph.node:  # ONNX Runtime would drop some of the Casts by itself
                source = values[node.input[0]]
                values[node.output[0]] = (
                    source.astype(as_numpy(node.attribute[0].i)) if node.attribute else source
                )
            for i, (middle, last) in enumerate(pairs):
                want = values["x"].astype(as_numpy(middle)).astype(as_numpy(last))
                np.testing.assert_array_equal(values[f"y{i}"], want, strict=True)


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Cast<to = 11>(x)  b = Cast<to = 1>(a)", {}),
        ("a = Cast<to = 10>(x)  b = Cast<to = 1>(a)", {"Cast": 2}),
        ("a = Transpose<perm = [1, 2, 0]>(x)  b = Transpose<perm = [2, 0, 1]>(a)", {}),
        ("a = Transpose<perm = [1, 2, 0]>(x)  b = Transpose(a)", {"Transpose": 1}),
        ("a = Unsqueeze(x, one)  b = Squeeze(a, one)", {}),
        ("a = Unsqueeze(x, zero)  c = Unsqueeze(a, zero)  b = Squeeze(c, one)", {"Unsqueeze": 1}),
        ("a = Unsqueeze(x, zero)  b = Reshape(a, rows)", {"Reshape": 1}),
        ("s = Shape(x)  b = Expand(x, s)", {}),
        ("b = Slice(x, zero, end)", {}),
        ("a = Slice(x, zero, zero, last)  b = Concat<axis = 2>(a, x)", {}),
        ("b = Slice(x, last, before, zero, last)", {"Slice": 1}),
        ("a = Slice(x, one, end)  b = Slice(a, zero, last, one)", {"Slice": 1}),
        ("a = Slice(x, one, end)  b = Slice(a, zero, last)", {"Slice": 2}),
    ],
)
def test_chains_merge_with_dynamic_sizes(nodes, left):
    numbers = ints(zero=[0], one=[1], last=[-1], end=[2**63 - 1], before=[-(2**63)], rows=[-1, 2])
    original = model(f"(float[m, n, 4] x) => (float[] y) {{ {nodes}  y = Neg(b) }}", **numbers)
    original.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(original).graph.output[0])
    assert operators(folded(original, *xs((3, 2, 4), (1, 1, 4), (0, 2, 4)))) == {"Neg": 1, **left}


@pytest.mark.parametrize("size", ["9", "n"])
def test_two_slices_of_one_axis_cut_what_numpy_does(size):
    random = np.random.default_rng(0)
    bounds = [-20, -3, -1, 0, 0, 1, 2, 5, 8, 20, 2**62]
    cuts = [(*random.choice(bounds, 2), random.choice([1, 1, 2, 3])) for _ in range(120)]
    numbers = {
        f"{part}{i}": [each] for i, cut in enumerate(cuts) for part, each in zip("set", cut, strict=True)
    }
    nodes = "".join(
        f"v{i} = Slice({f'v{i - 1}' if i % 2 else 'x'}, s{i}, e{i}, axis, t{i}) " for i in range(120)
    )
    outputs = ", ".join(f"float[k{i}] v{i}" for i in range(1, 120, 2))
    original = model(f"(float[{size}] x) => ({outputs}) {{ {nodes} }}", **ints(axis=[0], **numbers))
    result = folded(original)
    assert operators(result)["Slice"] <= (60 if size == "9" else 110)
    for feed in xs((9,)) if size == "9" else xs((9,), (2,), (30,)):
        for got, first, second in zip(run(result, feed), cuts[::2], cuts[1::2], strict=True):
            np.testing.assert_array_equal(got, feed["x"][slice(*first)][slice(*second)])


def test_the_work_grows_as_the_graph_does(monkeypatch):
    visits = []
    visit = sweeps._Folder._node
    monkeypatch.setattr(sweeps._Folder, "_node", lambda *given: visits.append(visit(*given)))
    counts = []
    for length in 20, 80:
        steps = "".join(
            f"s{i} = Shape(v{i})  u{i} = Unsqueeze(v{i}, zero)  r{i} = Reshape(u{i}, s{i})  v{i + 1} = Neg(r{i}) "
            for i in range(length)
        )
        visits.clear()
        result = folded(model(f"(float[3] v0) => (float[3] v{length}) {{ {steps} }}", **ints(zero=[0])))
        assert operators(result) == {"Neg": length}
        counts.append(len(visits))
    assert counts[1] <= 4 * counts[0]
