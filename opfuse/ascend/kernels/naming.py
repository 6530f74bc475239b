"""The names of operators, files and values. None comes from a model."""

import hashlib
import itertools
import re
from collections import Counter

import onnx

from opfuse.ascend import registrations
from opfuse.core.expressions import FUNCTIONS, Expression, Port, Step, parse
from opfuse.core.operators.ownership import RESERVED

PREFIX = "Opfuse"
_LONGEST_TYPE = 48
_READABLE_LETTERS = 28

# Huawei has more types than it has parser plugins. These are further ones that an elementwise operator might take.
_HUAWEIS = """
    AbsGrad AddN AddV2 Addcdiv Addcmul Adds Atan2 Axpy AxpyV2 Bias BiasAdd BNLL CeluV2 ClipByValue ClipByValueV2
    Digamma DivNoNan EluGrad EluV2 Erfc Erfinv Expm1 FastGelu FastGeluV2 FastGeluGrad FloorDiv FloorMod FusedMulAdd
    FusedMulAddN GeGlu GeGluV2 GeluGrad GeluV2 GLU Glu HardShrink HardSigmoidGrad HardSwishGrad Hardtanh
    HardtanhGrad Inv InvGrad IsClose IsFinite IsNan LeakyReluGrad Lerp Log1p LogAddExp LogicalAnd LogicalNot
    LogicalOr Logit LogSigmoid MaskedFill MaskedScale Maximum Minimum MishGrad MulNoNan Muls NanToNum NotEqual
    OnesLike Power Pows RealDiv ReciprocalGrad Relu6 Relu6Grad ReluGrad ReluV2 Rint RmsNorm Rsqrt RsqrtGrad Select
    SelectV2 SeluGrad SigmoidGrad Silu SiluGrad Sinc SoftplusGrad SoftplusV2 SoftShrink SqrtGrad Square
    SquaredDifference SquaredRelu SwiGlu Swish SwishGrad TanhGrad Threshold ThresholdV2 Trunc TruncateDiv Xdivy
    Xlog1py Xlogy ZerosLike GreaterEqual LessEqual AddRmsNorm
"""

# The entry is a C function with the name of the operator's files, so it cannot have a name that C++ has taken.
_CPP_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl const const_cast constexpr
    continue decltype default delete do double dynamic_cast else enum explicit export extern false float for friend goto
    if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile while xor
    xor_eq half linux unix main std twin input output attr ge gert ops optiling
    cbrt copysign exp10 exp2 fabs fdim fma fmax fmin fmod frexp gamma hypot j0 j1 ldexp lgamma log10 log2 logb modf nan
    nearbyint remainder scalb signbit sincos tgamma y0 y1 free index read write open close exit signal time
"""

_NOUNS = {
    **{"Add": "total", "Sub": "difference", "Mul": "product", "Div": "quotient", "Pow": "power"},
    **{"Min": "smaller", "Max": "larger", "Clip": "clipped", "Neg": "negated", "Abs": "magnitude"},
    **{"Floor": "floored", "Ceil": "ceiling", "Round": "rounded", "Sqrt": "root", "Exp": "exponential"},
    **{"Log": "logarithm", "Sin": "sine", "Cos": "cosine", "Tanh": "squashed", "Erf": "error_function"},
    **{
        "Less": "is_less",
        "LessOrEqual": "is_at_most",
        "Greater": "is_greater",
        "GreaterOrEqual": "is_at_least",
    },
    **{"Equal": "is_equal", "IsNaN": "is_nan", "Not": "opposite", "And": "both", "Or": "either"},
    **{"Xor": "just_one", "Where": "chosen", "ToBool": "is_nonzero", "ToFloat": "indicator"},
    **{"ToFloat16": "as_half", "ToBFloat16": "as_bfloat", "PRelu": "prelu"},
}


def stem(op_type: str) -> str:
    """The name of the operator's files and of its kernel, by msopgen's rule."""
    return re.sub(r"(?<=[^A-Z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", op_type).lower()


def readable(expression: Expression) -> Expression:
    """With the inputs named by position and the steps by what they give, so that equal ones have equal text."""
    names = {port.name: f"x{index}" for index, port in enumerate(expression.inputs)}
    needed = expression.needed_for(port.name for port in expression.outputs)
    counts: Counter[str] = Counter()
    steps = []
    for step in (each for each in expression.steps if each.name in needed):
        noun = _NOUNS.get(step.function, stem(step.function))
        counts[noun] += 1
        names[step.name] = noun if counts[noun] == 1 else f"{noun}{counts[noun]}"
        operands = tuple(names[each] if isinstance(each, str) else each for each in step.operands)
        steps.append(Step(names[step.name], step.function, operands))
    inputs, outputs = (
        tuple(Port(names[port.name], port.dtype) for port in ports)
        for ports in (expression.inputs, expression.outputs)
    )
    return parse(str(Expression(inputs, tuple(steps), outputs)))


def generated_type(expression: Expression, own_name: str = "") -> str:
    """The prefix keeps it from Huawei's types, and the digest from another model's in the same package."""
    functions = list(dict.fromkeys(step.function for step in expression.steps))
    telling = sorted(functions, key=lambda name: (name.startswith("To"), not FUNCTIONS[name].is_costly))[:3]
    words = re.findall(r"[a-z][a-z0-9]*", stem(own_name)) or [name for name in functions if name in telling]
    digest = hashlib.sha256(str(expression).encode()).hexdigest()[:8]
    starts = itertools.accumulate((word.capitalize() for word in words), initial="")
    return f"{PREFIX}{max((each for each in starts if len(each) <= _READABLE_LETTERS), key=len)}X{digest}"


def objection_to_type(name: str) -> str | None:
    """Why a plugin's name cannot be a type on a chip, if it cannot."""
    taken = {
        *_HUAWEIS.split(),
        *RESERVED,
        *(op_type.removeprefix("NPU") for _, op_type in registrations.OPSETS),
        *(op_type for _, op_type in registrations.OPSETS),
        *(schema.name for schema in onnx.defs.get_all_schemas()),
    }
    if name.lower() in {each.lower() for each in taken}:
        return "Huawei has an operator of that name, which a custom one would replace for every model"
    if not re.fullmatch(r"[A-Z][A-Za-z0-9]*", name) or len(name) > _LONGEST_TYPE or name.startswith(PREFIX):
        return f"a type must be a capital and letters or digits, {_LONGEST_TYPE} at most, and not start with {PREFIX}"
    if stem(name) in _CPP_WORDS.split():
        return f"its kernel would be called {stem(name)}, which C++ has taken"
    return None
