"""The kinds of block that a profile groups time by."""

MOVEMENT = "data movement"
_PRODUCT, _CONVOLUTION = "matrix product", "convolution"

# Standard operators, ONNX Runtime's and ours.
_OPERATORS = {
    "rotary embedding": "RotaryPositionEmbedding RotaryEmbedding",
    "gated activation": "SwiGlu GeGluV2",
    "elementwise chain": "Elementwise",
    "scale and bias": "Scale",
    "head and loss": "FusedCrossEntropyLossWithMaxSum FusedLinearCrossEntropyLossGrad OnlineMaxSum "
    "FusedLinearOnlineMaxSum RowStatistics LinearRowStatistics LinearRowStatisticsGrad LinearCrossEntropyStep "
    "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss",
    _PRODUCT: "Einsum",
    "softmax": "Softmax LogSoftmax",
    "recurrent layer": "LSTM GRU RNN DynamicQuantizeLSTM",
    "resizing": "Resize Upsample GridSample",
    "control flow": "If Loop Scan",
    "lookup": "Gather GatherElements GatherND",
    "shape arithmetic": "Shape Size Range ConstantOfShape",
    MOVEMENT: "Transpose Reshape Flatten Squeeze Unsqueeze Identity Concat Split Slice Expand Tile Pad Cast "
    "ScatterND ScatterElements Trilu DepthToSpace SpaceToDepth ReorderInput ReorderOutput",
    "single elementwise node": "Add Sub Mul Div Pow Neg Abs Sqrt Reciprocal Exp Log Erf Sin Cos Tanh Min Max Sum "
    "Clip Where Not And Or Equal Less LessOrEqual Greater GreaterOrEqual IsNaN Floor Ceil Round",
    "activation": "Relu LeakyRelu PRelu Elu Selu Sigmoid HardSigmoid HardSwish Softplus Mish Swish",
}
_BY_NAME = {name: kind for kind, names in _OPERATORS.items() for name in names.split()}
# Operators come in families, such as MatMulInteger, FusedMatMul and MatMulNBits. The first that fits counts.
_BY_PART = {
    "MatMul": _PRODUCT,
    "Gemm": _PRODUCT,
    "Conv": _CONVOLUTION,
    "Attention": "attention",
    "Norm": "norm",
    "Gelu": "activation",
    "Pool": "pooling",
    "Reduce": "reduction",
    "uantize": "quantisation",
}
_RULES = {
    "rotary embedding": "rotary",
    "norm": "rms-norm add-rms-norm normalize",
    "gated activation": "gated-activation",
    "elementwise chain": "elementwise",
    "scale and bias": "scale scale-no-bias",
    "head and loss": "log-likelihood logit-statistics loss-tail chunked-head row-statistics lm-head "
    "softmax-cross-entropy shared-statistics soft-cap",
}


def of_operator(op_type: str, otherwise: str = "other") -> str:
    families = (kind for part, kind in _BY_PART.items() if part in op_type)
    return _BY_NAME.get(op_type) or next(families, otherwise)


def of_rule(name: str) -> str:
    return next((kind for kind, names in _RULES.items() if name in names.split()), name)


def is_heavy(op_type: str) -> bool:
    """Whether it multiplies matrices, beside which whatever is merged into it costs little."""
    return of_operator(op_type) in (_PRODUCT, _CONVOLUTION)
