import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shape_claims import inferred

import opfuse
from opfuse.core import io
from opfuse.core.graph import dims
from opfuse.core.graph.facts import facts_of
from opfuse.core.inference import infer
from support import declined, fuse, model, normal, run_stock

CONSTANTS = {"zero": 0, "one": 1, "v0": [0], "v1": [1], "minus": [-1], "end": [2**63 - 1], "v8": [8]}


def shape_of_y(body, inputs="float[B, S, 8] x", sizes=None, **weights):
    loaded = io.load(model(f"({inputs}) => (float[] y) {{ {body} }}", **CONSTANTS, **weights))
    infer(loaded, sizes)
    return dims.describe(facts_of(loaded.graph.outputs[0]).shape)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = Concat<axis = 0>(minus, v8) y = Reshape(x, t)", "[B*S, 8]"),
        (
            "s = Shape(x) b = Gather(s, zero) u = Unsqueeze(b, v0) t = Concat<axis = 0>(u, minus) y = Reshape(x, t)",
            "[B, 8*S]",
        ),
        # How TorchScript writes expand().
        (
            """s = Shape(x) n = Shape(s) o = ConstantOfShape<value = int64[1] {1}>(n) m = Mul(o, minus)
               e = Equal(s, m) t = Where(e, o, s) r = ReduceSum(x) y = Expand(r, t)""",
            "[B, S, 8]",
        ),
        (
            "p = Constant<value_ints = [0, 0, 0, 0, 1, 0]>() w = Pad(x, p) y = Slice(w, v1, end, v1)",
            "[B, S, 8]",
        ),
        ("c = Concat<axis = 1>(x, x) a, y = Split<axis = 1, num_outputs = 2>(c)", "[B, S, 8]"),
        ("s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) y = Cast<to = 1>(r)", "[S]"),
        ("t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t)", "[B, S, S]"),
        ("y = GlobalAveragePool(x)", "[B, S, 1]"),
        ("y = Squeeze(x)", "[unknown rank]"),
        # S may be below 8, and B may be 1 where S is not.
        ("y = Slice(x, v0, v8, v1)", "[B, ?, 8]"),
        ("t = Transpose<perm = [1, 0, 2]>(x) y = Add(x, t)", "[?, ?, 8]"),
    ],
)
def test_symbolic_shapes(body, expected):
    assert shape_of_y(body) == expected


def test_a_target_that_is_partly_unknown_keeps_its_known_axes():
    body = "t = Concat<axis = 0>(n, n, v8) y = Reshape(x, t)"
    assert shape_of_y(body, "float[B, S, 8] x, int64[1] n") == "[?, ?, 8]"


def test_sizes_are_carried_through():
    assert shape_of_y("y = Flatten<axis = 2>(x)", sizes={"B": 3, "S": 5}) == "[15, 8]"


BOUNDS = st.sampled_from([-(2**63), -9, -2, -1, 0, 1, 3, 9, 2**63 - 1])


@given(st.integers(0, 6), BOUNDS, BOUNDS, st.sampled_from([1, 2, -1, -3]), st.booleans())
def test_slice_claims_only_what_onnx_runtime_does(size, start, end, step, symbolic):
    bounds = {"a": [start], "b": [end], "c": [step]}
    body, inputs = "y = Slice(x, a, b, v0, c)", f"float[{'N' if symbolic else size}] x"
    [actual] = run_stock(
        model(f"({inputs}) => (float[] y) {{ {body} }}", v0=[0], **bounds), {"x": normal(size)}
    )
    claim = shape_of_y(body, inputs, **bounds)
    assert "?" in claim or eval(claim, {"N": size}) == [actual.size]


def with_value_info(body, **shapes):
    original = model(
        f"(float[N, 3, 3] x) => (float[?, ?, ?] y) {{ {body} }}", s=normal(3, 1), b=normal(3, 1, seed=1)
    )
    original.graph.value_info.extend(onnx.helper.make_tensor_value_info(n, 1, s) for n, s in shapes.items())
    return original


def test_contradicted_value_info_is_ignored_and_dropped():
    fused = fuse(
        with_value_info("h = Neg(x) p = Mul(h, s) y = Add(p, b)", h=[3, 3]), {"x": normal(3, 3, 3)}
    ).model
    assert "h" not in {info.name for info in fused.graph.value_info}


def test_value_info_fills_gaps_only_while_none_of_it_is_stale():
    body = "g = Neg(x) h = vendor.Thing(g) p = Mul(h, s) y = Add(p, b)"
    assert opfuse.optimize(with_value_info(body, g=["N", 3, 3], h=["N", 3, 3])).report.fused
    assert "unknown" in declined(with_value_info(body, g=[1, 3, 3], h=[1, 3, 3]))


def test_a_carried_value_that_grows_is_not_taken_for_its_first_shape():
    original = model(
        """(float[2, 1] x) => (float[?, ?] y) { y = Loop(count, , x) <body = step(int64 i, bool go, float[] h)
            => (bool on, float[] next) { on = Identity(go) p = Mul(h, s) a = Add(p, s) next = Relu(a) }> }""",
        count=3,
        s=normal(4),
    )
    assert "could be broadcast" in declined(original)


def test_a_pooling_window_that_starts_in_the_padding_does_not_count():
    body = "y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"
    [pooled] = run_stock(model(f"(float[1, 2, 5] x) => (float[] y) {{ {body} }}"), {"x": normal(1, 2, 5)})
    assert shape_of_y(body, "float[1, 2, 5] x") == str(list(pooled.shape))


def test_shapes_pass_through_local_functions():
    original = model(
        "(float[N, 4] x) => (float[4, N] y) { h = lib.Flip<order = [1, 0]>(x) p = Mul(h, s) y = Add(p, s) }",
        s=normal(4, 1),
    )
    text = '<domain: "lib", opset_import: ["" : 18]> Flip <order> (a) => (r) { r = Transpose<perm: ints = @order>(a) }'
    original.functions.append(onnx.parser.parse_function(text))
    result = fuse(original, {"x": normal(2, 4)})
    assert len(result.report.fused) == 1
    assert result.model.functions[0].node[0].attribute[0].ref_attr_name == "order"


@given(st.lists(st.integers(-3, 3), min_size=6, max_size=6))
def test_dimension_arithmetic_agrees_with_integers(numbers):
    a, b, c, d, *sizes = numbers
    values = dict(zip("MN", np.abs(sizes).tolist(), strict=True))
    m, n = dims.named("M"), dims.named("N")
    expression = (m * a + b) * (n * c + d) - m
    actual = (values["M"] * a + b) * (values["N"] * c + d) - values["M"]
    assert eval(repr(expression), values) == actual
    assert actual >= 0 or not dims.is_nonnegative(expression)


def target(*entries):
    """Nodes that make `t` from x's axes (numbers) and from constants (names)."""
    nodes = [f"s{axis} = Shape<start = {axis}, end = {axis + 1}>(x)" for axis in range(2)]
    names = ", ".join(entry if isinstance(entry, str) else f"s{entry}" for entry in entries)
    return f"{' '.join(nodes)} t = Concat<axis = 0>({names}) "


MERGED = "f = Flatten<axis = 2>(x) "


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        # A 0 would copy the same size, or has no axis to copy.
        (target(0, 1, "minus", "v1") + "y = Reshape(x, t)", "[B, S, 8, 1]"),
        (target("v1", "v1", "v8", 0, 1) + "y = Reshape(x, t)", "[1, 1, 8, B, S]"),
        # With S = 0 the second axis copies the 8.
        (target(0, 1, "v8") + MERGED + "y = Reshape(f, t)", "[B, ?, 8]"),
        (target(0, 1, "v8") + MERGED + "y = Reshape<allowzero = 1>(f, t)", "[B, S, 8]"),
        # That needs B = 0 too, so the product is still known, and so is a sum with x.
        (target(0, 1, "v8") + MERGED + "r = Reshape(f, t) y = Flatten<axis = 2>(r)", "[B*S, 8]"),
        (target(0, 1, "v8") + MERGED + "r = Reshape(f, t) y = Add(r, x)", "[B, S, 8]"),
        # With S = 0 these could not run.
        (target("v1", 1, "v8") + "r = ReduceSum<keepdims = 0>(x, v0) y = Reshape(r, t)", "[1, S, 8]"),
        (target(1, 1, "minus") + "r = ReduceSum<keepdims = 0>(x, v0) y = Reshape(r, t)", "[S, S, ?]"),
        ('y = Einsum<equation = "bsd,btd->bst">(x, x)', "[B, S, S]"),
        ("y = PRelu(x, x)", "[B, S, 8]"),
        ("f = Constant<value_floats = [1.0, 1.0, 2.5]>() y = Resize(x, , f)", "[B, S, 20]"),
        ('y = MaxPool<kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER">(x)', "[B, S, 4]"),
        ("s = Shape(x) n = Cast<to = 6>(s) t = Cast<to = 7>(n) y = ConstantOfShape(t)", "[B, S, 8]"),
    ],
)
def test_sizes_that_stay_proven(body, expected):
    assert shape_of_y(body) == expected


@pytest.mark.parametrize(
    "step",
    [
        "k{1} = Mul(k{0}, k{0})",
        "a{0} = Add(k{0}, v1) k{1} = Mul(a{0}, k{0})",
        "a{0} = Div(k{0}, v8) b{0} = Min(k{0}, v8) k{1} = Add(a{0}, b{0})",
    ],
)
def test_repeated_arithmetic_stays_small(step):
    steps = " ".join(step.format(index, index + 1) for index in range(100))
    loaded = io.load(model(f"(float[B, 3] x) => (int64[2] k100) {{ k0 = Shape(x) {steps} }}", **CONSTANTS))
    infer(loaded)
    symbolic, number = facts_of(loaded.graph.outputs[0]).elements
    assert abs(number) <= 2**63
    reads = []
    dims.evaluate(symbolic, lambda part: reads.append(part) or 1)
    assert len(reads) < 1000


def test_a_size_beyond_64_bits_is_unknown():
    body = "a = Tile(x, end) y = Tile(a, end)"
    assert shape_of_y(body, "float[2] x") == "[?]"


def test_a_formula_keeps_the_meaning_of_a_name_that_is_one():
    rows, size = dims.named("seq - 1"), dims.named("n")
    assert str(rows) == "seq - 1"
    assert eval(str(3 * rows * size - rows), {"seq": 5, "n": 7}) == 3 * 4 * 7 - 4


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[B, 8, N] x, float[4, 8, 5] w", "y = Conv<pads = [4, 4], dilations = [2]>(x, w)", "[B, 4, N]"),
        ("float[] x, float[4, 8, 5] w", "y = Conv(x, w)", "[?, 4, ?]"),
        (
            "float[B, 8, N] x, float[8, 2, 4] w",
            "y = ConvTranspose<strides = [2], pads = [1, 1], group = 2>(x, w)",
            "[B, 4, 2*N]",
        ),
        (
            "float[B, 8, N] x, float[4, 8, 3] w",
            "f = Constant<value_floats = [1.0, 1.0, 2.0]>() u = Resize(x, , f) "
            "y = Conv<strides = [2], pads = [1, 1]>(u, w)",
            "[B, 4, N]",
        ),
        ("float[B, 8, N] x", "y = MaxPool<kernel_shape = [3], pads = [1, 1]>(x)", "[B, 8, N]"),
        ("float[B, N] x, float[20] w", "s = Constant<value_int = 5>() y = STFT(x, s, w)", "[B, ?, 11, 2]"),
        ("float[B, 16, 1] x", "y = DFT<onesided = 1>(x)", "[B, 9, 2]"),
        ("float[N] x", "n = Size(x) y = HannWindow(n)", "[N]"),
        ("int64 n, float f", "b = Constant<value_int = 8>() y = MelWeightMatrix(b, n, n, f, f)", "[?, 8]"),
        ("float[A, B] x, int64[N] axes", "y = ReduceSum(x, axes)", "[?, ?]"),
        ("float[A, B] x, int64[N] axes", "y = ReduceSum<keepdims = 0>(x, axes)", "[unknown rank]"),
    ],
)
def test_sizes_through_windows_and_transforms(inputs, body, expected):
    assert str(inferred(model(f"({inputs}) => () {{ {body} }}", 19))["y"]) == f"float32{expected}"
