"""Seeded random expressions, with inputs to match."""

import numpy as np

from opfuse.core.expressions import FUNCTIONS, parse
from opfuse.core.expressions.functions import NUMBER, SETTING, TRUTH

FLOAT_NAMES = ("float32", "float16", "bfloat16")
DTYPE_NAMES = (*FLOAT_NAMES, "bool", "uint8", "int32", "int64")
LITERALS = ("0", "1", "2", "3", "-1", "0.5", "-0.25", "1.7", "1e-2")
SETTINGS = ("0.2", "0.5", "1", "1.5")
# These round once or not at all, so any chain of them equals NumPy's. Others may be off by a few last places, which a
# later step can magnify without bound. Sign, Floor or Less, for one, turn a last place into a whole step.
EXACT_FUNCTIONS = tuple(
    name
    for name, function in FUNCTIONS.items()
    if not function.is_costly or name in ("Div", "Reciprocal", "Sqrt")
)


def _pick(random, options):
    return options[random.integers(len(options))]


def _recent(random, names):
    """Late values are likelier, so that the steps form chains."""
    return names[-min(random.geometric(0.5), len(names))]


def random_expression(random, functions=FUNCTIONS, dtypes=DTYPE_NAMES, max_steps=12, max_inputs=4):
    """A valid text. Its first input is a float, and its first output is its last step, if `dtypes` can hold that."""
    floats = [each for each in dtypes if each in FLOAT_NAMES]
    values, statements = {NUMBER: [], TRUTH: []}, []
    for index in range(random.integers(1, max_inputs + 1)):
        dtype = _pick(random, dtypes if index else floats)
        values[TRUTH if dtype == "bool" else NUMBER].append(f"x{index}")
        statements.append(f"input x{index} {dtype}")
    for index in range(random.integers(1, max_steps + 1)):
        name = _pick(
            random, [each for each in functions if values[TRUTH] or TRUTH not in FUNCTIONS[each].takes]
        )
        function = FUNCTIONS[name]
        chained, words = random.integers(len(function.takes)), []
        for position, kind in enumerate(function.kinds):
            if kind == SETTING:
                words.append(_pick(random, SETTINGS))
            elif position == chained:
                words.append(_recent(random, values[kind]))
            else:
                words.append(
                    _pick(random, LITERALS if kind == NUMBER and random.random() < 0.3 else values[kind])
                )
        values[function.gives].append(f"t{index}")
        statements.append(f"t{index} = {name} {' '.join(words)}")
    storable = values[NUMBER] + (values[TRUTH] if "bool" in dtypes else [])
    first = f"t{index}" if f"t{index}" in storable else values[NUMBER][-1]
    for name in (first, *(_pick(random, storable) for _ in range(random.integers(3)))):
        statements.append(f"output {name} {'bool' if name in values[TRUTH] else _pick(random, floats)}")
    return "; ".join(statements)


def random_array(random, dtype, shape):
    if dtype == np.bool_:
        return np.asarray(random.random(shape) < 0.5)
    values = np.asarray(2 * random.standard_normal(shape))
    return np.asarray(np.abs(values) if dtype == np.uint8 else values).astype(dtype)


def random_inputs(random, text, shape=None, broadcast=True):
    """The first input has the whole shape. The others may lack axes, or have 1 in their place."""
    if shape is None:
        shape = [_pick(random, (1, 2, 3, 5, 8)) for _ in range(random.integers(4))]
        shape.insert(random.integers(len(shape) + 1), _pick(random, (1, 7, 32, 45, 600)))
    arrays = []
    for index, port in enumerate(parse(text).inputs):
        own = list(shape)
        if index and broadcast and random.random() < 0.7:
            own = [
                _pick(random, (1, size)) for size in own[_pick(random, (0, random.integers(len(own) + 1))) :]
            ]
        arrays.append(random_array(random, port.dtype.numpy(), own))
    return arrays
