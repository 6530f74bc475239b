"""An expression for people to read, and as a function that needs only NumPy."""

from collections import Counter
from collections.abc import Sequence

from opfuse.ascend.kernels.naming import stem
from opfuse.core.expressions import Expression, Step
from opfuse.core.expressions.expression import Term, spelled
from opfuse.core.graph.facts import BFLOAT16, BOOL, dtype_name

# Each sign, and how tightly it binds.
_INFIX = {
    **{"Or": ("or", 1), "Xor": ("xor", 1), "And": ("and", 2), "Equal": ("==", 3)},
    **{"Less": ("<", 3), "LessOrEqual": ("<=", 3), "Greater": (">", 3), "GreaterOrEqual": (">=", 3)},
    **{"Add": ("+", 4), "Sub": ("-", 4), "Mul": ("*", 5), "Div": ("/", 5), "Pow": ("^", 6)},
}
_TIGHTEST = 7
_SPELLINGS = {"IsNaN": "is_nan", "PRelu": "prelu", "ToBFloat16": "to_bfloat16"}
# A longer part of a formula gets a line of its own.
_LONGEST_PART = 40

_NUMPY = {
    **{name: f"{{0}} {sign} {{1}}" for name, (sign, _) in _INFIX.items()},
    **{name: f"np.{name.lower()}({{0}})" for name in ("Abs", "Sign", "Floor", "Ceil", "Sqrt", "Exp", "Log")},
    **{name: f"np.{name.lower()}({{0}})" for name in ("Sin", "Cos", "Tanh", "IsNaN", "Reciprocal")},
    **{"Or": "{0} | {1}", "Xor": "{0} ^ {1}", "And": "{0} & {1}", "Not": "~{0}", "Neg": "-{0}"},
    "Pow": "np.float_power({0}, {1})",
    "Min": "np.minimum({0}, {1})",
    "Max": "np.maximum({0}, {1})",
    "Clip": "np.where(np.isnan({0}), {0}, np.fmin(np.fmax({0}, {1}), {2}))",
    "Round": "np.rint({0})",
    "Erf": "erf({0})",
    "Relu": "np.maximum({0}, 0)",
    "PRelu": "np.where({0} < 0, {0} * {1}, {0})",
    "LeakyRelu": "np.where({0} >= 0, {0}, {0} * {1})",
    "HardSigmoid": "np.clip({0} * {1} + {2}, 0, 1)",
    "HardSwish": "{0} * np.clip({0} / 6 + 0.5, 0, 1)",
    "Sigmoid": "1 / (1 + np.exp(-{0}))",
    "Softplus": "np.logaddexp({0}, 0)",
    "Softsign": "{0} / (1 + np.abs({0}))",
    "Elu": "np.where({0} >= 0, {0}, {1} * np.expm1({0}))",
    "Selu": "{2} * np.where({0} >= 0, {0}, {1} * np.expm1({0}))",
    "Mish": "{0} * np.tanh(np.logaddexp({0}, 0))",
    "Gelu": "{0} / 2 * (1 + erf({0} / math.sqrt(2)))",
    "GeluTanh": "{0} / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * ({0} + 0.044715 * {0} ** 3)))",
    "Where": "np.where({0}, {1}, {2})",
    "ToBool": "{0} != 0",
    "ToFloat": "{0} * 1.0",
    "ToFloat16": "{0}.astype(np.float16)",
    "ToBFloat16": "{0}.astype(np.float32).astype(bfloat16)",
}

_OPENING = '''\
erf = np.vectorize(math.erf, otypes=[np.float64])


def carried(array):
    """Each step is computed in float64 and rounded to float32."""
    array = np.asarray(array)
    return array if array.dtype == bool else array.astype(np.float32).astype(np.float64)
'''

Part = tuple[str, int]


def _applied(step: Step, operands: Sequence[Part]) -> Part:
    if step.function not in _INFIX:
        name = _SPELLINGS.get(step.function, stem(step.function))
        return f"{name}({', '.join(text for text, _ in operands)})", _TIGHTEST
    sign, binding = _INFIX[step.function]
    (left, left_binding), (right, right_binding) = operands
    if left_binding < binding or (sign == "^" and (left_binding == binding or left.startswith("-"))):
        left = f"({left})"
    return f"{left} {sign} {f'({right})' if right_binding <= binding else right}", binding


def of_step(step: Step) -> str:
    return f"{step.name} = {_applied(step, [(spelled(each), _TIGHTEST) for each in step.operands])[0]}"


def lines(expression: Expression) -> list[str]:
    """One for each output, after one for each value that is long or used more than once."""
    uses = Counter(name for step in expression.steps for name in step.reads)
    uses.update(port.name for port in expression.outputs)
    only_stored = {port.name for port in expression.outputs if uses[port.name] == 1}
    parts: dict[Term, Part] = {}
    found = []
    for step in expression.steps:
        part = _applied(step, [parts.get(each, (spelled(each), _TIGHTEST)) for each in step.operands])
        if step.name in only_stored or (uses[step.name] == 1 and len(part[0]) <= _LONGEST_PART):
            parts[step.name] = part
        else:
            found.append(f"{step.name} = {part[0]}")
    results = (parts[port.name][0] if port.name in parts else port.name for port in expression.outputs)
    return found + [f"y{index} = {text}" for index, text in enumerate(results)]


def _in_python(term: Term) -> str:
    if isinstance(term, str):
        return term
    return f"np.float64('{term}')" if spelled(term).endswith(("inf", "nan")) else f"np.float64({term!r})"


def numpy_source(expression: Expression) -> str:
    """A module whose `compute` takes the inputs and returns the outputs."""
    names = [port.name for port in expression.inputs]
    body = [f"{name} = carried({name})" for name in names]
    for step in expression.steps:
        body.append(f"{step.name} = carried({_NUMPY[step.function].format(*map(_in_python, step.operands))})")
    dtypes = {BOOL: "bool", BFLOAT16: "bfloat16"}
    results = (
        f"{port.name}.astype({dtypes.get(port.dtype, f'np.{dtype_name(port.dtype)}')})"
        for port in expression.outputs
    )
    body.append(f"return [{', '.join(results)}]")
    code = "".join(f"    {line}\n" for line in body)
    imports = "import math\n\nimport numpy as np\n" + "from ml_dtypes import bfloat16\n" * (
        "bfloat16" in code
    )
    return f'{imports}\n{_OPENING}\n\n@np.errstate(all="ignore")\ndef compute({", ".join(names)}):\n{code}'
