"""Elementwise's native kernel, against NumPy and against ONNX Runtime's own nodes."""

import itertools
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from random_expressions import (
    DTYPE_NAMES,
    EXACT_FUNCTIONS,
    random_array,
    random_expression,
    random_inputs,
)

import opfuse
from opfuse.core.expressions import FUNCTIONS, parse
from opfuse.core.expressions.expression import MAX_INPUTS, MAX_OUTPUTS, MAX_STEPS
from opfuse.core.expressions.functions import NUMBER, TRUTH
from opfuse.core.operators.operands import IllegalOperandsError
from opfuse.runtime import bfloat16
from support import model, normal, run_node, run_stock, session_options, single_node

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, 3, -3, 0.5, -2.5, 1e-40, -200, 3e38, -3e38])
SUM = "input a float32; input b float32; t = Add a b; output t float32"


def library_session(proto, threads=1):
    """With none of opfuse's Python checks."""
    options = session_options(threads)
    options.register_custom_ops_library(opfuse.library_path())
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def native(text, *arrays, threads=1):
    dtypes = [port.dtype.numpy() for port in parse(text).outputs]
    proto, feed = single_node("Elementwise", arrays, dtypes, expression=text)
    return bfloat16.run(library_session(proto, threads), None, feed)


def assert_identical(got, want, text=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), text
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32), text)


def assert_equals_numpy(text, *arrays, threads=1):
    for got, want in zip(native(text, *arrays, threads=threads), parse(text).evaluate(arrays), strict=True):
        assert_identical(got, want, text)


def one_step(name):
    function = FUNCTIONS[name]
    dtypes, names = {NUMBER: "float32", TRUTH: "bool"}, "abc"[: len(function.takes)]
    inputs = "".join(
        f"input {each} {dtypes[kind]}; " for each, kind in zip(names, function.takes, strict=True)
    )
    operands = " ".join([*names, *["0.2", "0.5"][: len(function.settings)]])
    return f"{inputs}t = {name} {operands}; output t {dtypes[function.gives]}"


def assert_within_4_ulp(got, want):
    with np.errstate(all="ignore"):
        close = np.abs(got.astype(float) - want) <= 4 * np.spacing(np.abs(want))
    wrong = ~(close | (got == want) | (np.isnan(got) & np.isnan(want)))
    assert not wrong.any(), (np.flatnonzero(wrong)[:5], got[wrong][:5], want[wrong][:5])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_native_functions_over_the_whole_range(name):
    random, function = np.random.default_rng(0), FUNCTIONS[name]
    corners = np.array(list(itertools.product(SPECIAL, repeat=len(function.takes)))).T
    arrays = []
    for kind, special in zip(function.takes, corners, strict=True):
        any_float = random.integers(1 << 32, size=3000, dtype=np.uint32).view(np.float32)
        usual = np.float32(random.standard_normal((4, 1000)) * [[1], [5], [50], [1e5]]).ravel()
        numbers = np.concatenate([special, any_float, usual, np.rint(usual[:2000]) / 2])
        arrays.append(numbers if kind == NUMBER else random.random(numbers.size) < 0.5)
    with np.errstate(invalid="ignore"):
        [got], [want] = native(one_step(name), *arrays), parse(one_step(name)).evaluate(arrays)
    if name in EXACT_FUNCTIONS:
        assert_identical(got, want)
    else:
        assert_within_4_ulp(got, want)
    if name not in ("Min", "Max"):  # ONNX Runtime has no one answer for 0 against -0
        zeros = (got == 0) & (want == 0)
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


def test_native_whole_results_are_exact():
    """A Floor or an Equal behind them would show a last place."""
    base, exponent = np.float32(np.mgrid[-10:11, 0:8])
    assert_equals_numpy(one_step("Pow"), base, exponent)
    assert_equals_numpy(one_step("Pow"), base * base, np.array(0.5, np.float32))
    assert_equals_numpy(one_step("Cos"), np.float32([0, 1e-5, -1e-4, np.pi]))
    for name in "Exp", "Sigmoid", "Sin", "Tanh":
        assert_equals_numpy(one_step(name), np.float32([0, 1e-20]))
    assert_equals_numpy(one_step("Log"), np.float32([1]))


def test_native_powers_near_the_ends_of_the_range():
    random = np.random.default_rng(0)
    x = np.float32(np.exp(random.standard_normal(9000) * np.repeat([1e-3, 0.3, 20], 3000)))
    y = np.float32(random.uniform(-152, 129, x.size) / np.log2(x.astype(float) + 1e-30))
    assert_within_4_ulp(*native(one_step("Pow"), x, y), *parse(one_step("Pow")).evaluate([x, y]))


@pytest.mark.parametrize(
    "name", ["Relu", "Sign", "Softsign", "Softplus", "Mish", "Gelu", "HardSwish", "Log", "Max", "Min", "Pow"]
)
def test_native_special_values_are_onnx_runtimes(name):
    names = "ab"[: len(FUNCTIONS[name].takes)]
    arrays = np.array(list(itertools.product(SPECIAL[:7], repeat=len(names)))).T.copy()
    inputs = ", ".join(f"float[N] {each}" for each in names)
    stock = model(f"({inputs}) => (float[N] y) {{ y = {name}({', '.join(names)}) }}", opset=20)
    [want] = run_stock(stock, dict(zip(names, arrays, strict=True)))
    np.testing.assert_allclose(*native(one_step(name), *arrays), want, rtol=1e-5)


def test_native_arithmetic_has_onnx_runtimes_bits():
    """No product is fused with a sum, and no division becomes a product."""
    stock = model(
        """(float[N] x, float[N] y, float three) => (float[N] z) {
            a = Mul(x, y) b = Add(a, x) c = Div(b, three) d = Pow(c, three) e = Sub(d, y) z = Pow(e, two) }""",
        two=np.float32(2),
    )
    text = """input x float32; input y float32; input three float32;
        a = Mul x y; b = Add a x; c = Div b three; d = Pow c three; e = Sub d y; z = Pow e 2; output z float32"""
    feed = {"x": normal(3001), "y": normal(3001, seed=1), "three": np.array(3, np.float32)}
    assert_identical(*native(text, *feed.values()), *run_stock(stock, feed))


@pytest.mark.parametrize("seed", range(4))
def test_native_random_expressions(seed):
    random = np.random.default_rng(seed)
    for _ in range(30):
        text = random_expression(random, EXACT_FUNCTIONS)
        assert_equals_numpy(text, *random_inputs(random, text))


def test_native_random_expressions_of_every_function():
    """A later step may magnify a last place, so each is held against NumPy on the very operands that it had."""
    random = np.random.default_rng(0)
    for _ in range(30):
        text = random_expression(random, dtypes=("float32", "bool"))
        parsed, arrays = parse(text), random_inputs(random, text)
        dtypes = {
            step.name: "bool" if FUNCTIONS[step.function].gives == TRUTH else "float32"
            for step in parsed.steps
        }
        every_step = text[: text.index("; output")] + "".join(f"; output {a} {b}" for a, b in dtypes.items())
        values = dict(zip([port.name for port in parsed.inputs], arrays, strict=True))
        values.update(zip(dtypes, native(every_step, *arrays), strict=True))
        for step, statement in zip(parsed.steps, re.findall(r"t\d+ = [^;]+", text), strict=True):
            reads = dict.fromkeys(step.reads)
            inputs = "".join(f"input {name} {values[name].dtype}; " for name in reads)
            alone = parse(f"{inputs}{statement}; output {step.name} {dtypes[step.name]}")
            [want] = alone.evaluate([values[name] for name in reads])
            assert_within_4_ulp(np.float32(values[step.name]).ravel(), np.float32(want).ravel())
        for port, got in zip(parsed.outputs, native(text, *arrays), strict=True):
            assert_identical(got, values[port.name], text)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_native_broadcasts(dtype):
    number = "ToFloat" if dtype == "bool" else "Neg"
    text = f"input a float32; input b {dtype}; n = {number} b; t = Sub a n; output t float32"
    proto, _ = single_node("Elementwise", [normal(), normal()], [np.float32], expression=text)
    for value, port in zip(proto.graph.input, parse(text).inputs, strict=True):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, port.dtype, None))
    session, random = library_session(proto), np.random.default_rng(0)
    shapes = [(), (0, 3), (2, 0, 1), (700, 3), (3, 700), (3, 1024), (5, 70, 9), (30, 2, 2, 3), (2, 3, 2, 130)]
    for shape in shapes:
        for kept in itertools.product([False, True], repeat=len(shape)):
            b = random_array(
                random, parse(text).inputs[1].dtype.numpy(), np.where(kept, shape, 1).astype(int)
            )
            for a in normal(*shape), normal(*np.where(kept, 1, shape).astype(int)):
                [got] = bfloat16.run(session, None, {"in0": a, "in1": b})
                assert_identical(got, *parse(text).evaluate([a, b]))


def test_native_outputs_of_different_shapes():
    text = """input x float16; input g float32; input unused int64; input h float32;
        r = Reciprocal g; dead = Exp x; y = Mul x r; z = Add r h; small = Less y 0;
        output y float32; output r float32; output small bool; output y float32; output z bfloat16; output x float32"""
    arrays = normal(3, 700, dtype=np.float16), normal(3, 1), np.arange(11), normal(5)
    assert_equals_numpy(text, *arrays)
    assert_equals_numpy(text, arrays[0][:, :0], *arrays[1:])


def test_native_unnamed_outputs():
    text = "input x float32; a = Neg x; b = Abs a; c = Add a b; output a float32; output b float32; output c float32"
    x = normal(100)
    for kept in range(3):
        proto, feed = single_node("Elementwise", [x], [np.float32] * 3, expression=text)
        for index in sorted({0, 1, 2} - {kept}, reverse=True):
            proto.graph.node[0].output[index] = ""
            del proto.graph.output[index]
        assert_identical(*library_session(proto).run(None, feed), [-x, abs(x), abs(x) - x][kept])


def test_native_float16_is_rounded_where_onnx_runtime_keeps_float32():
    text = "input a float16; t = Mul a 1.1; output t float16"
    x = normal(1000)
    [y] = run_node("library", "Elementwise", [x], [np.float32], expression=text)
    assert_identical(y, np.float32(np.float16(np.float32(np.float16(x)) * np.float32(1.1))))
    between = model(
        f"""(float16[N] x) => (float16[N] y) <float16[N] b> {{
            a = Sin(x) b = ai.opfuse.Elementwise<expression = "{text}">(a) y = Sin(b) }}"""
    )
    between.opset_import.add(domain="ai.opfuse", version=1)
    [y] = library_session(between).run(None, {"x": np.float16(x)})
    np.testing.assert_allclose(y, np.sin(1.1 * np.sin(x)), atol=3e-3)


def test_results_do_not_depend_on_threads_or_position():
    text = """input x float32; input p float32; a = Mul x p; b = Sin a; c = Exp x; d = Log c; e = Pow b p; f = Add d e;
        output f float32"""
    x, p = (
        normal(60, 1111) * np.float32(10 ** np.linspace(0, 6, 1111)),
        np.float32(np.arange(60) % 6)[:, None],
    )
    [want] = native(text, x, p)
    assert_identical(*native(text, x, p, threads=3), want)
    assert_identical(native(text, x.T.copy(), p.T.copy())[0].T, want)


def test_native_outputs_that_bypass_the_cache():
    text = (
        "input x float32; input g float32; t = Mul x g; output t float32; output t float16; output g float32"
    )
    assert_equals_numpy(text, normal(1001, 1), normal(3001), threads=2)


def largest(inputs=MAX_INPUTS, steps=MAX_STEPS, outputs=MAX_OUTPUTS):
    """Half of its steps are alive at once."""
    half = steps // 2
    return "; ".join(
        [
            *(f"input x{i} float32" for i in range(inputs)),
            *(f"t{i} = Clip x{i % inputs} -{i} {i}" for i in range(half)),
            *(f"t{i} = Add t{i - 1} t{i - half}" for i in range(half, steps)),
            *(f"output t{steps - 1 - i} float32" for i in range(outputs)),
        ]
    )


def test_native_largest_expression():
    assert_equals_numpy(
        largest(), *(normal(*[(5, 77), (77,), (5, 1), ()][i % 4], seed=i) for i in range(MAX_INPUTS))
    )


def test_native_literals_round_as_numpys():
    """The fourth lies just above a tie, which only rounding through a double misses."""
    words = (
        "0.1",
        "-0",
        "16777217",
        "1.00000005960464477539062500001",
        "1e-45",
        "7e-46",
        "3.4028236e38",
        "1e999",
    )
    words += "1e-999", "-inf", "nan", "00012.50e+01", "9" * 40 + "." + "9" * 40 + "e-040"
    steps = "".join(f"t{i} = Mul x {word}; " for i, word in enumerate(words))
    text = f"input x float32; {steps}" + "; ".join(f"output t{i} float32" for i in range(len(words)))
    with np.errstate(over="ignore"):
        want = np.float32([float(word) for word in words])
    assert np.array(native(text, np.array(1, np.float32))).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([normal(3)], [np.float32], "needs 2 inputs and 1 outputs"),
        ([normal(3)] * 3, [np.float32], "needs 2 inputs"),
        ([normal(3)] * 2, [np.float32] * 2, "needs 2 inputs and 1 outputs"),
        ([normal(3), normal(4)], [np.float32], "do not broadcast"),
        ([normal(2, 0), normal(2)], [np.float32], "do not broadcast"),
        ([normal(3), normal(3, dtype=np.float16)], [np.float32], "input 1 does not have the dtype"),
        ([normal(3, dtype=np.float64), normal(3)], [np.float32], "input 0 does not have the dtype"),
        ([normal(3)] * 2, [np.bool_], "output 0 does not have the dtype"),
        ([None, normal(3)], [np.float32], "Elementwise"),
    ],
)
def test_the_library_refuses_wrong_operands(inputs, outputs, message):
    with pytest.raises(Exception, match=message):
        run_node("library", "Elementwise", inputs, outputs, expression=SUM)


def test_the_library_never_writes_to_a_bound_output_of_another_dtype():
    """The kernel asks for an output's dtype only in its first run, and relies on this check of ONNX Runtime's."""
    proto, feed = single_node("Elementwise", [normal(64)] * 2, [np.float32], expression=SUM)
    session = library_session(proto)
    session.run(None, feed)
    binding, memory = session.io_binding(), np.zeros(256, np.uint8)
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out0", "cpu", 0, np.uint8, [64], memory.ctypes.data)
    with pytest.raises(Exception, match="type"):
        session.run_with_iobinding(binding)
    assert not memory.any()


WORDS = (
    *(
        "input",
        "output",
        "=",
        ";",
        "",
        "x0",
        "t0",
        "t1",
        "Add",
        "Where",
        "Not",
        "Elu",
        "add",
        "bool",
        "int64",
        "float64",
    ),
    *(
        "inf",
        "-inf",
        "nan",
        "-nan",
        "+1",
        "1.",
        ".5",
        "1e",
        "1e+5",
        "1e+-5",
        "1e1000",
        "1E5",
        "0x10",
        "1_0",
        "--1",
        "1,5",
    ),
    *(
        "1" * 40,
        "1" * 41,
        "0." + "1" * 41,
        "a" * 32,
        "a" * 33,
        "_a",
        "A",
        "\u0661",
        "\xe9",
        "\0",
        "\t",
        "\n",
        "\v",
        "\xa0",
    ),
)


def damaged(random, text):
    """Edits words more often than characters, so that many results are still valid."""
    parts = re.findall(r"[^ ;]+|.", text) if random.random() < 0.8 else list(text)
    for _ in range(random.integers(1, 3)):
        at, other = random.integers(len(parts), size=2)
        word = WORDS[random.integers(len(WORDS))]
        parts[at] = (word, word, parts[other], parts[at] + word, "", parts[at] + " ")[random.integers(6)]
    return "".join(parts)


def test_the_library_reads_exactly_what_python_reads():
    random = np.random.default_rng(0)
    texts = [
        "",
        ";",
        SUM + ";",
        SUM + "\0",
        "input x float32",
        "output x float32",
        "input x bool;output\tx\rbool\n",
    ]
    texts += [largest(inputs=MAX_INPUTS + 1), largest(steps=MAX_STEPS + 1), largest(outputs=MAX_OUTPUTS + 1)]
    texts += [SUM.replace("Add a b", f"Add a {word}") for word in WORDS]
    texts += [f"input {word} float32; output {word} float32" for word in WORDS]
    texts += [damaged(random, random_expression(random, EXACT_FUNCTIONS, max_steps=3)) for _ in range(400)]
    accepted = 0
    for text in texts:
        try:
            parse(text)
        except IllegalOperandsError:
            proto, _ = single_node("Elementwise", [normal(1)], [np.float32], expression=text)
            with pytest.raises(Exception, match="the expression is damaged"):
                library_session(proto)
        else:
            accepted += 1
            assert_equals_numpy(text, *random_inputs(random, text, (3, 13)))
    assert 30 < accepted < len(texts) / 2


@pytest.mark.parametrize("attributes", [{}, {"expression": 3}, {"expression": b"input \xff\xfe float32"}])
def test_the_library_needs_a_text(attributes):
    with pytest.raises(Exception, match=r"expression is (required|damaged)"):
        run_node("library", "Elementwise", [normal(1)], [np.float32], **attributes)
