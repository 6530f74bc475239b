"""How far ONNX's own inference is believed: as far as tests/core/test_sound_shapes.py holds it against runs."""

from opfuse.core.graph import dims
from opfuse.core.graph.dims import Shape
from opfuse.core.graph.facts import Facts
from opfuse.core.inference.call import GIVE_UP, Call

# The operators whose sizes are believed.
SIZES = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan", "Round", "Sign", "IsInf"),
    *(
        "IsNaN",
        "BitwiseNot",
        "Celu",
        "Elu",
        "HardSigmoid",
        "HardSwish",
        "LeakyRelu",
        "Mish",
        "Selu",
        "Shrink",
    ),
    *(
        "Softplus",
        "Softsign",
        "Swish",
        "ThresholdedRelu",
        "Hardmax",
        "CumSum",
        "CumProd",
        "Dropout",
        "EyeLike",
    ),
    *("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("BatchNormalization", "LayerNormalization", "RMSNormalization", "LpNormalization", "LRN"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearMatMul"),
    *("Gemm", "Det", "RotaryEmbedding", "Attention", "RNN", "GRU", "LSTM", "ReverseSequence"),
    *("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "DepthToSpace", "SpaceToDepth", "GridSample"),
    *("AffineGrid", "RoiAlign", "CenterCropPad", "Col2Im"),
    *("ArgMax", "ArgMin", "TopK", "OneHot", "GatherND", "Scatter", "ScatterElements", "TensorScatter"),
    *("Compress", "Unique", "NonMaxSuppression", "SoftmaxCrossEntropyLoss"),
    *(
        "SequenceAt",
        "SequenceConstruct",
        "SequenceEmpty",
        "SequenceErase",
        "SequenceInsert",
        "SequenceLength",
    ),
    *("SplitToSequence", "Optional", "OptionalGetElement", "OptionalHasElement", "Identity"),
    *("ai.onnx.ml.Binarizer", "ai.onnx.ml.LabelEncoder"),
}
# The operators whose rank alone is believed. Most have a rule of ours, which lacked a fact.
RANKS = {
    *("Reshape", "Expand", "Tile", "ConstantOfShape", "Slice", "Split", "Pad", "Range", "Flatten", "Resize"),
    *("NonZero", "ConcatFromSequence", "MaxUnpool", "Multinomial", "MaxRoiPool", "TfIdfVectorizer"),
    *("BitCast", "Expm1", "Log1p", "LogCumSumExp", "SwiGLU", "GeGLU", "GroupedMatMul", "Pack", "Unpack"),
    *("CausalConvWithState", "LinearAttention", "DequantizePacked", "ImageDecoder"),
    *("RegexFullMatch", "StringConcat", "StringSplit"),
}


def _attended(call: Call, claim: Shape) -> Shape:
    """Attention's first output. Where ONNX Runtime runs the operator's body, other operands can widen it."""
    query = call.shape()
    heads = query[1] if len(query) == 4 else call.attribute("q_num_heads")
    rows = (query[0], heads, query[-2])
    batches = [(call.shape(index)[0], 1, 1) for index in (1, 2)]
    widened = dims.broadcast(rows, *batches, call.shape(3)[:-1] if call.has(3) else ())
    batch, heads, length = (a if a == b else dims.disputed() for a, b in zip(rows, widened, strict=True))
    if len(query) == 4:
        return batch, heads, length, call.shape(2)[-1]
    # ONNX computes with 0 in place of a size that is no number.
    return batch, length, claim[-1] if claim[-1] != 0 and isinstance(heads, int) else dims.disputed()


def believed(call: Call, domain: str, claim: Facts, output: int) -> Facts:
    """What is kept of ONNX's claim about one output. Of an operator not listed here, that is the dtype."""
    name = f"{domain}.{call.op_type}" if domain else call.op_type
    if name == "SplitToSequence" and claim.container and call.has(1) and not call.attribute("keepdims", 1):
        # ONNX ignores keepdims beside a split, and ONNX Runtime may drop the axis all the same.
        claim.container.sequence_type.elem_type.tensor_type.ClearField("shape")
    if name == "Attention" and output:
        return Facts(claim.dtype, tuple(dims.disputed() for _ in range(4)))
    if claim.shape is None:
        return claim if name in SIZES else Facts(claim.dtype)
    if name in RANKS:
        return Facts(claim.dtype, tuple(dims.unknown() for _ in claim.shape))
    try:
        if name == "Attention":
            return Facts(claim.dtype, _attended(call, claim.shape))
    except GIVE_UP:
        return Facts(claim.dtype)
    return claim if name in SIZES else Facts(claim.dtype)
