import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opfuse
from opfuse.core import expressions
from opfuse.core.expressions import reading
from opfuse.core.expressions.expression import MAX_OUTPUTS
from opfuse.plugins import Operand, Operator, Var, op, register, rule
from support import (
    BF16,
    assert_close,
    attributes,
    fuse,
    fused_nodes,
    model,
    normal,
    operators,
    run_stock,
    session_options,
    torch_gradients,
)

SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3.5, 20, -20, np.inf, -np.inf, np.nan], np.float32)
ONLY = {"passes": ["elementwise"]}


def number(value):
    return np.array(value, np.float32)


def chain(body, inputs="float[N, 12] x", outputs="float[N, 12] y", opset=20, **weights):
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", opset=opset, **weights)


def functions(proto):
    """For each fused node, the functions of its steps."""
    texts = (attributes(node)["expression"].decode() for node in fused_nodes(proto))
    return [[step.function for step in expressions.parse(text).steps] for text in texts]


def reasons(result):
    return " | ".join(miss.reason for miss in result.report.declined if miss.rule == "elementwise")


UNARY = "Neg Abs Floor Ceil Round Reciprocal Sqrt Exp Log Sin Cos Tanh Erf Relu Sigmoid Softplus Sign"
UNARY += " Softsign HardSwish Mish Gelu Elu Selu LeakyRelu HardSigmoid Identity Clip"
STEPS = [
    *(f"t = {name}(a)" for name in UNARY.split()),
    *(f"t = {name}(a, z)" for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "PRelu")),
    *(f"t = {name}(a, z, x)" for name in ("Sum", "Min", "Max")),
    *(f"c = {name}(a, z) t = Where(c, a, half)" for name in ("Less", "LessOrEqual", "Equal")),
    *(f"c = {name}(a, z) t = Cast<to=1>(c)" for name in ("Greater", "GreaterOrEqual")),
    *(f"c = IsNaN(a) d = Cast<to=9>(z) e = {name}(c, d) t = Where(e, z, x)" for name in ("And", "Or", "Xor")),
    "c = Less(a, z) d = Not(c) t = CastLike(d, x)",
    "t = Elu<alpha=0.3>(a)",
    "t = Selu<alpha=0.3, gamma=2.0>(a)",
    "t = LeakyRelu<alpha=1.5>(a)",
    "t = HardSigmoid<alpha=0.3, beta=0.1>(a)",
    't = Gelu<approximate="tanh">(a)',
    "t = Clip(a, half)",
    't = Clip(a, "", half)',
    "t = Pow(a, three)",
]


def test_every_operator_gives_what_onnx_runtime_gives():
    """One graph holds them all, each between two nodes of its own."""
    names = {name: f"{name}{{0}}" for name in "acdet"}
    lines = []
    for index, step in enumerate(STEPS):
        text = f"a = Sub(x, zero{index}) {step} y{index} = Mul(t, gain)"
        words = [names.get(word, word) for word in re.split(r"\b", text)]
        lines.append("".join(words).format(index))
    outputs = ", ".join(f"float[N, 12] y{index}" for index in range(len(STEPS)))
    zeros = {f"zero{index}": np.zeros((1, 12), np.float32) for index in range(len(STEPS))}
    original = chain(
        " ".join(lines),
        "float[N, 12] x, float[N, 12] z, float[12] gain, "
        + ", ".join(f"float[1, 12] {name}" for name in zeros),
        outputs,
        half=number(0.5),
        three=np.array(3),
    )
    x, z = np.meshgrid(SPECIAL, SPECIAL)
    feed = {"x": x.copy(), "z": z.copy(), "gain": np.ones(12, np.float32), **zeros}
    result = fuse(original, feed, feed | {"x": normal(12, 12), "z": normal(12, 12, seed=1)}, **ONLY)
    assert operators(result.model) == {"Elementwise": len(STEPS)}
    assert {word for step in STEPS for word in re.findall(r"[A-Z]\w+", step)} == reading.OP_TYPES


def test_the_snake_is_one_node_and_its_weight_stays_an_input():
    original = chain(
        "a = Mul(g, x) s = Sin(a) p = Pow(s, two) q = Div(p, g) y = Add(x, q)", g=normal(12), two=number(2)
    )
    result = fuse(original, {"x": normal(5, 12)}, {"x": normal(0, 12)})
    [node] = result.model.graph.node
    assert list(node.input) == ["g", "x"]
    assert attributes(node)["expression"].decode() == (
        "input x0 float32; input x1 float32; t0 = Mul x0 x1; t1 = Sin t0; t2 = Pow t1 2; "
        "t3 = Div t2 x0; t4 = Add x1 t3; output t4 float32"
    )
    assert not opfuse.optimize(result.model, verify=False).report.fused


def test_clips_bounds_were_attributes_before_opset_11():
    original = chain("a = Neg(x) b = Clip<min=-0.5>(a) y = Exp(b)", opset=9)
    assert functions(fuse(original, {"x": SPECIAL[None]}).model) == [["Neg", "Clip", "Exp"]]


@pytest.mark.parametrize("opset", [10, 11, 12])
def test_a_bound_that_clip_lacks_treats_infinity_as_onnx_runtime_does(opset):
    original = chain("a = Neg(x) y = Clip(a)", "float16[N] x", "float16[N] y", opset)
    assert fuse(original, {"x": SPECIAL.astype(np.float16)}).report.fused


def test_an_exponent_of_a_type_that_no_input_may_have_ends_the_chain():
    original = chain("a = Neg(x) b = Exp(a) y = Pow(b, two)", two=np.array([2], np.int8))
    assert functions(opfuse.optimize(original, verify=False).model) == [["Neg", "Exp"]]


def test_two_random_draws_are_no_repeat():
    original = chain(
        "r = RandomNormalLike(x) q = RandomNormalLike(x) a = Mul(r, x) y = Exp(a) b = Mul(q, x) z = Exp(b)",
        outputs="float[N, 12] y, float[N, 12] z",
    )
    assert operators(opfuse.optimize(original, verify=False).model) == {
        "RandomNormalLike": 2,
        "Elementwise": 2,
    }


def test_a_value_that_others_read_is_one_more_output():
    original = chain(
        "a = Exp(x) c = Less(a, x) y = Mul(a, x) s = Softmax(a)",
        outputs="float[N, 12] y, bool[N, 12] c, float[N, 12] s",
    )
    result = fuse(original, {"x": normal(3, 12)})
    assert operators(result.model) == {"Elementwise": 1, "Softmax": 1}
    assert len(fused_nodes(result.model)[0].output) == 3


def test_a_group_never_feeds_itself():
    original = chain("a = Neg(x) b = Exp(a) m = Softmax(b) c = Mul(m, b) y = Add(c, a)")
    result = fuse(original, {"x": normal(3, 12)}, **ONLY)
    assert functions(result.model) == [["Neg", "Exp"], ["Mul", "Add"]]


def test_two_groups_do_not_wait_for_each_other():
    original = chain(
        """a = Exp(x) b = Sin(z) sa = Softmax(a) sb = Softmax(b)
        y = Mul(a, sb) w = Mul(b, sa)""",
        "float[N, 12] x, float[N, 12] z",
        "float[N, 12] y, float[N, 12] w",
    )
    assert len(fuse(original, {"x": normal(3, 12), "z": normal(3, 12, seed=1)}).report.fused) == 1


def test_work_on_a_small_operand_is_not_repeated():
    original = chain("a = Exp(g) b = Log(a) c = Mul(x, b) y = Tanh(c)", "float[N, 12] x, float[N, 1] g")
    result = fuse(original, {"x": normal(3, 12), "g": normal(3, 1)})
    assert functions(result.model) == [["Exp", "Log"], ["Mul", "Tanh"]]


def test_sizes_that_turn_out_to_be_one_broadcast():
    original = chain(
        "a = Exp(x) b = Mul(a, z) y = Tanh(b)",
        "float[N, 12] x, float[M, 12] z",
        "float[N, 12] a, float[?, 12] y",
    )
    feeds = [{"x": normal(n, 12), "z": normal(m, 12, seed=1)} for n, m in ((1, 4), (4, 1), (4, 4), (1, 0))]
    assert len(fuse(original, *feeds).report.fused) == 1


def test_long_and_wide_groups_are_cut():
    long = chain("v0 = Neg(x) " + " ".join(f"v{i + 1} = Sin(v{i})" for i in range(300)) + " y = Neg(v300)")
    assert set(operators(fuse(long, {"x": normal(3, 12)}).model)) == {"Elementwise"}
    count = 3 * MAX_OUTPUTS
    wide = chain(
        "v0 = Neg(x) " + " ".join(f"v{i + 1} = Add(v{i}, in{i})" for i in range(count)),
        ", ".join(["float[N, 12] x", *(f"float[N, 12] in{i}" for i in range(count))]),
        ", ".join(f"float[N, 12] v{i + 1}" for i in range(count)),
    )
    feed = {each.name: normal(2, 12, seed=index) for index, each in enumerate(wide.graph.input)}
    assert len(fuse(wide, feed).model.graph.node) <= 4


def test_arithmetic_on_sizes_stays():
    original = chain(
        """s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) r = Ceil(h) i = Cast<to=7>(r)
        y = ConstantOfShape(i)""",
        outputs="float[?, ?] y",
        half=number(0.5),
    )
    assert not fuse(original, {"x": normal(3, 12)}).report.fused


def test_a_function_whose_last_bit_decides_a_whole_number_stays():
    """As T5 puts distances into buckets: at a power of two, the quotient is a whole number or just below."""
    original = chain(
        "f = Cast<to=1>(x) q = Div(f, eight) l = Log(q) r = Div(l, ln2) m = Mul(r, eight) y = Cast<to=7>(m)",
        "int64[N] x",
        "int64[N] y",
        eight=number(8),
        ln2=number(np.log(2)),
    )
    result = fuse(original, {"x": 2 ** np.arange(40)}, tolerance=0)
    assert functions(result.model) == [["Div"], ["Div", "Mul"]]
    assert "another last bit" in reasons(result)


@pytest.mark.parametrize(("to", "dtype"), [(10, np.float16), (16, BF16)])
def test_a_rounding_that_the_graph_asks_for_is_kept(to, dtype):
    original = chain(f"a = Mul(x, x) h = Cast<to={to}>(a) w = Cast<to=1>(h) y = Sub(w, a)")
    x = normal(4, 12) * np.float32(200)
    result = fuse(original, {"x": x}, tolerance=0)
    assert operators(result.model) == {"Elementwise": 1}
    with np.errstate(over="ignore"):
        want = (x * x).astype(dtype).astype(np.float32) - x * x
    np.testing.assert_array_equal(opfuse.InferenceSession(result.model).run(None, {"x": x})[0], want)


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, x) b = Sub(a, x) y = Div(b, x)",
        "a = Mul(x, x) w = Cast<to=1>(a) r = Sqrt(w) y = Cast<to=10>(r)",
        "a = Mul(x, x) b = Floor(a) y = Sub(a, b)",
    ],
)
def test_float16_gives_onnx_runtimes_bits(body):
    original = chain(body, "float16[N, 12] x", "float16[N, 12] y")
    x = (normal(40, 12) * np.logspace(-1, 2.5, 12)).astype(np.float16)
    assert operators(fuse(original, {"x": x}, tolerance=0).model) == {"Elementwise": 1}


def test_each_bfloat16_node_rounds():
    original = chain(
        "a = Add(x, big) y = Sub(a, big)", "bfloat16[N] x", "bfloat16[N] y", big=np.array(192, BF16)
    )
    x = (normal(50) * 9).astype(BF16)
    [got] = opfuse.InferenceSession(opfuse.optimize(original, verify=False).model).run(None, {"x": x})
    np.testing.assert_array_equal(got.astype(np.float32), np.rint(x.astype(np.float32)))


def test_other_dtypes_and_unknown_ranks_stay():
    for dtype in "double", "int64":
        original = chain("a = Neg(x) y = Mul(a, x)", f"{dtype}[N] x", f"{dtype}[N] y")
        assert not opfuse.optimize(original).report.fused
    original = chain("a = Neg(x) y = Mul(a, x)", "float[] x", "float[] y")
    result = opfuse.optimize(original)
    assert not result.report.fused
    assert "rank of an input is unknown" in reasons(result)


IMAGE = "float[1, 16, 8, 8] x", "float[1, 16, 8, 8] y"
ROWS = "float[N, 12] x", "float[N, 12] y"
TOKENS = "float[B, N, 12] x", "float[B, N, 12] y"
NORM = """m = ReduceMean<axes=[-1]>(s) d = Sub(s, m) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p)
    e = Add(v, tiny) r = Sqrt(e) n = Div(d, r) g = Mul(n, bias) y = Add(g, bias)"""
GELU = "d = Div(s, root) e = Erf(d) p = Add(e, one) m = Mul(s, p) y = Mul(m, half)"
RUNTIMES_OWN = {
    "Conv before": (IMAGE, "c = Conv(x, kernel) a = Add(c, channels) y = Relu(a)"),
    "layout of the conv": (IMAGE, "c = Conv(x, kernel) d = Conv(c, kernel) a = Add(c, d) y = Relu(a)"),
    "one Gemm": (ROWS, "m = MatMul(x, matrix) a = Add(m, bias) y = Relu(a)"),
    "the product before": (ROWS, "m = Gemm(x, matrix) a = Sum(m, bias) y = Relu(a)"),
    "one LayerNormalization": (TOKENS, f"a = Add(x, bias) s = Add(a, x) {NORM}"),
    "one node of this": (TOKENS, f"s = Add(x, bias) {GELU}"),
    "by itself": (ROWS, "s = Sigmoid(x) y = Mul(x, s)"),
    "as many bytes": (TOKENS, "m = MatMul(x, matrix) h = Mul(m, half) y = Tanh(h)"),
    "Transposes": (ROWS, "t = Transpose(x) a = Neg(t) b = Exp(a) y = Transpose(b)"),
    "quantised values": (
        ROWS,
        """q = QuantizeLinear(x, half) d = DequantizeLinear(q, half) a = Add(d, d) r = Relu(a)
        p = QuantizeLinear(r, half) y = DequantizeLinear(p, half)""",
    ),
    "computes? it once": (ROWS, "a = Neg(x) b = Exp(a) c = Neg(x) d = Exp(c) s = Softmax(b) y = Add(s, d)"),
    "Casts would cost": (
        ("float16[N, 12] x", "float16[N, 12] y"),
        "s = Softmax(x) a = Neg(s) b = Exp(a) y = Softmax(b)",
    ),
}


def as_onnx_runtime_runs(proto, path):
    options = session_options()
    options.optimized_model_filepath = str(path)
    options.register_custom_ops_library(opfuse.library_path())
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("reason", RUNTIMES_OWN)
def test_onnx_runtime_keeps_what_it_does_better(reason, tmp_path):
    (inputs, outputs), body = RUNTIMES_OWN[reason]
    weights = {"kernel": normal(16, 16, 1, 1), "channels": normal(16, 1, 1), "matrix": normal(12, 12)}
    weights |= {"bias": normal(12), "root": number(2**0.5), "one": number(1), "half": number(0.5)}
    weights |= {"two": number(2), "tiny": number(1e-5)}
    original = chain(body, inputs, outputs, 17, **{k: v for k, v in weights.items() if k in body})
    result = opfuse.optimize(original, verify=False, **ONLY)
    assert re.search(reason, reasons(result))
    ours, stock = (as_onnx_runtime_runs(each, tmp_path / "run.onnx") for each in (result.model, original))
    assert ours.total() <= stock.total()
    assert "Elementwise" not in ours or ours.total() < stock.total() or reason == "computes? it once"


def test_a_spelled_out_hard_swish_between_convolutions_is_one_chain():
    original = chain(
        "c = Conv(x, k) a = Add(c, three) l = Clip(a, zero, six) m = Mul(c, l) h = Div(m, six) y = Conv(h, k)",
        *IMAGE,
        k=normal(16, 16, 1, 1),
        three=number(3),
        zero=number(0),
        six=number(6),
    )
    assert functions(opfuse.optimize(original, verify=False, **ONLY).model) == [["Add", "Clip", "Mul", "Div"]]


def test_a_chain_ends_at_a_call_that_the_chip_lacks():
    original = chain("a = Neg(x) b = Exp(a) s = Sin(b) c = Mul(s, x) y = Abs(c)")
    result = fuse(original, {"x": normal(3, 12)}, target="Ascend310B1")
    assert functions(result.model) == [["Neg", "Exp"], ["Mul", "Abs"]]
    assert "Sin" in reasons(result)


def test_a_near_miss_of_another_pass_is_still_reported():
    original = chain(
        "p = Mul(x, s) y = Add(p, b)", outputs="float[N, 12] y, float[N, 12] p", s=normal(12), b=normal(12)
    )
    result = fuse(original, {"x": normal(3, 12)})
    assert [fusion.rule for fusion in result.report.fused] == ["elementwise"]
    assert [(miss.rule, miss.node) for miss in result.report.declined] == [("scale", "y")]


def test_a_chain_in_a_branch_reads_the_graph_around_it():
    original = chain(
        """a = Neg(x) b = Exp(a)
        y = If(c) <then_branch = t () => (float[N, 12] u) { d = Mul(a, b) u = Sin(d) },
                   else_branch = e () => (float[N, 12] v) { v = Abs(a) }>""",
        "float[N, 12] x, bool c",
    )
    result = fuse(original, *({"x": normal(3, 12), "c": np.array(c)} for c in (True, False)))
    assert sorted(functions(result.model)) == [["Mul", "Sin"], ["Neg", "Exp"]]


def test_gradients_reach_scalar_weights():
    import torch

    original = chain("a = Mul(x, g) s = Sin(a) r = Relu(s) y = Div(r, t)", g=normal(12), t=number(1.5))
    fused = opfuse.optimize(original).model
    assert operators(fused) == {"Elementwise": 1}
    x = normal(3, 12)
    got = run_stock(opfuse.grad(fused, of="y", wrt=["x", "g", "t"]).model, {"x": x})[1:]
    want = torch_gradients(lambda x, g, t: torch.relu(torch.sin(x * g)) / t, x, normal(12), number(1.5))
    for each in zip(got, want, strict=True):
        assert_close(*each)


def test_a_plugin_goes_first_and_gets_the_kernel(tmp_path):
    square = Operator(
        name="Square",
        summary="",
        inputs=(Operand("x"),),
        outputs=(Operand("y"),),
        compute=lambda x: x * x,
        body=lambda b, x: b.Mul(x, x),
    )
    register(square)

    @rule("square", op.Mul(Var("x"), Var("x")), order=10**12)
    def late(match, b):
        return {match.result: b.fused(square, match["x"])[0]}

    register(late)
    result = fuse(chain("a = Neg(x) b = Exp(a) y = Mul(b, b)"), {"x": normal(3, 12)})
    assert operators(result.model) == {"Elementwise": 1, "Square": 1}
    result.save(tmp_path / "fused.onnx")
    options = session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = opfuse.InferenceSession(tmp_path / "fused.onnx", options)
    session.run(None, {"x": normal(3, 12)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [each["args"]["op_name"] for each in events if each["cat"] == "Node"] == ["Elementwise"] * 2


def test_a_plugin_that_takes_the_operators_name_leaves_chains_unfused():
    register(
        Operator(
            name="Elementwise",
            summary="",
            inputs=(Operand("x"),),
            outputs=(Operand("y"),),
            compute=np.negative,
        )
    )
    result = fuse(chain("a = Neg(x) y = Exp(a)"), {"x": normal(3, 12)})
    assert "a plugin has taken the name" in reasons(result)
