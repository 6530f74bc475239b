"""The calls for an expression, run in NumPy on the tensors that they were given."""

import math

import numpy as np
import pytest
from random_expressions import EXACT_FUNCTIONS, FLOAT_NAMES, random_expression, random_inputs

from opfuse.ascend.kernels import formulas, naming
from opfuse.chip_families import Family
from opfuse.core.expressions import FUNCTIONS, parse
from opfuse.core.expressions.functions import NUMBER, SETTING, TRUTH
from opfuse.hardware import vector
from opfuse.hardware.vector.program import INPUT, OUTPUT, SCRATCH, Value
from support import BF16

BASIC = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
CALLS = {
    **BASIC,
    **{f"{name}s": function for name, function in BASIC.items()},
    **{"Sub": np.subtract, "Div": np.divide, "Abs": np.abs, "Sqrt": np.sqrt, "Exp": np.exp, "Ln": np.log},
    **{"Sin": np.sin, "Cos": np.cos, "Power": np.float_power, "Erf": np.vectorize(math.erf, otypes=[float])},
    **{"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal, "EQ": np.equal},
    **{"Select": np.where, "Duplicate": lambda x: x, "Relu": lambda x: np.where(x < 0, 0, x)},
    "LeakyRelu": lambda x, alpha: np.where(x >= 0, x, x * alpha),
    # A chip's roundings lose the sign of a zero, and the library's go through int32.
    **{"CAST_FLOOR": lambda x: np.floor(x) + 0, "CAST_CEIL": lambda x: np.ceil(x) + 0},
    **{"CAST_RINT": lambda x: np.rint(x) + 0, "CAST_NONE": lambda x: x},
    **{name: lambda x, f=f: f(x).astype(np.int32) for name, f in (("Floor", np.floor), ("Ceil", np.ceil))},
    "Round": lambda x: np.rint(x).astype(np.int32),
}
DTYPES = {"float": np.float32, "half": np.float16, "bfloat16_t": BF16, "uint8_t": np.uint8, "mask": np.bool_}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, -0.3, 2**23 + 1, -3e9, np.inf, -np.inf, np.nan]


@np.errstate(all="ignore")
def run(expression, arrays, family=Family.A2):
    program = vector.lower(expression, vector.UNITS[family])
    given, held = dict(zip((port.name for port in expression.inputs), arrays, strict=True)), {}
    for call in program.calls:
        place = program.places[call.result]
        read = [held[program.places[x]] if isinstance(x, Value) else np.float32(x) for x in call.operands]
        if call.function == INPUT:
            result = given[call.part]
            held[program.places[call.spare]] = None
        elif call.function == "Cast" and call.result.holds != "float":
            result = read[0]
        else:
            name = (
                call.mode.partition("::")[2]
                if call.function.startswith(("Cast", "Compare"))
                else call.function
            )
            result = CALLS[name](*(np.asarray(x, None if x.dtype == bool else float) for x in read))
        assert call.may_overwrite_operand or place not in [program.places[x] for x in call.reads]
        held[place] = np.asarray(result).astype(DTYPES[call.result.holds])
    return [held[OUTPUT, index].astype(port.dtype.numpy()) for index, port in enumerate(expression.outputs)]


def of_function(name, *words):
    function = FUNCTIONS[name]
    ports = [f"input x{i} {'bool' if kind == TRUTH else 'float32'}" for i, kind in enumerate(function.takes)]
    words = words or ["0.3" if kind == SETTING else f"x{i}" for i, kind in enumerate(function.kinds)]
    gives = "float32" if function.gives == NUMBER else "bool"
    return parse("; ".join([*ports, f"y = {name} {' '.join(words)}", f"output y {gives}"]))


def grid(expression):
    sweep = np.geomspace(1e-20, 80, 400)
    numbers = np.float32([*SPECIAL, *sweep, *-sweep] if len(expression.inputs) == 1 else SPECIAL)
    return np.meshgrid(
        *([False, True] if port.dtype.name == "BOOL" else numbers for port in expression.inputs)
    )


def assert_like_the_expression(name, expression, family):
    arrays = grid(expression)
    [got], [want] = run(expression, arrays, family), expression.evaluate(arrays)
    got = np.broadcast_to(got, want.shape)
    # Far below 0, Gelu is a difference of two numbers near 1, and GeluTanh magnifies its exponent's rounding.
    atol = 1e-6 if name.startswith("Gelu") else 1e-37
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=atol, err_msg=str(expression))
    if name not in ("Sign", "Clip", "Min", "Max"):
        zeros = (want == 0) & (got == 0)
        assert np.array_equal(np.signbit(got[zeros]), np.signbit(want[zeros])), expression


@pytest.mark.parametrize("family", [Family.A2, Family.INFERENCE])
def test_every_function_keeps_its_digits_and_special_values(family):
    for name in FUNCTIONS.keys() - {"ToBFloat16"} if family is Family.INFERENCE else FUNCTIONS:
        assert_like_the_expression(name, of_function(name), family)


def test_a_literal_may_stand_for_any_operand():
    for name, function in FUNCTIONS.items():
        for place in (
            i for i, kind in enumerate(function.takes) if kind == NUMBER and len(function.takes) > 1
        ):
            for literal in "0", "-0", "1", "2", "-3", "7", "0.5", "-0.5", "1.7", "-inf", "nan":
                words = [literal if i == place else f"x{i}" for i in range(len(function.takes))]
                assert_like_the_expression(name, of_function(name, *words), Family.A2)


def test_no_value_is_overwritten_while_it_is_needed():
    random = np.random.default_rng(0)
    functions = [name for name in EXACT_FUNCTIONS if name not in ("HardSwish", "Sign", "Clip", "Min", "Max")]
    for _ in range(200):
        text = random_expression(random, functions, (*FLOAT_NAMES, "bool", "uint8", "int32"), max_steps=30)
        arrays = random_inputs(random, text, [20])
        for got, want in zip(run(parse(text), arrays), parse(text).evaluate(arrays), strict=True):
            np.testing.assert_array_equal(got.astype(float), want.astype(float), text)


def test_a_long_chain_needs_no_more_scratch_than_a_short_one():
    steps = "; ".join(f"t{i + 1} = {('Sin', 'Sigmoid')[i % 2]} t{i}" for i in range(100))
    program = vector.lower(parse(f"input t0 float32; {steps}; output t100 float32"), vector.UNITS[Family.A2])
    assert program.count(SCRATCH) == 2


def test_the_numpy_source_of_every_function():
    for name in FUNCTIONS:
        expression, module = naming.readable(of_function(name)), {}
        exec(formulas.numpy_source(expression), module)
        [got], [want] = module["compute"](*grid(expression)), expression.evaluate(grid(expression))
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7, err_msg=name)


def test_a_formula_has_the_brackets_that_it_needs():
    steps = "s = Add a b; d = Sub a s; p = Mul s 2; q = Div d p; r = Pow -2 q; e = Exp r"
    expression = parse(f"input a float32; input b float32; {steps}; output e float32")
    assert formulas.lines(expression) == ["s = a + b", "y0 = exp((-2) ^ ((a - s) / (s * 2)))"]
