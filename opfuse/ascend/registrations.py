"""The opsets for which Huawei's published source registers an ONNX parser plugin with ATC.

An opset here is the model's import, which must match exactly. The registrations are those of the files
`*_onnx_plugin.cpp` in these repositories:

- hicann/ops-nn at e5c3fa9327
- hicann/ops-math at c41933244c
- hicann/ops-cv at 6ae8765346
- hicann/ops-transformer at 0d28c7d5cf, with flash attention at 3e3a59fe10 and rotary embedding at 8063411548

A few of Huawei's own operators are known only from `onnx.yaml` in Ascend/msit at 6e3e887329. The parser itself is
`parser/parser/onnx/` in hicann/ge at ffdcbc9f74. None of this was confirmed by running ATC.
"""

_STANDARD = {
    "1,6,8-18": "HardSigmoid",
    "1,8-18": "LpNormalization MaxRoiPool ReduceSumSquare",
    "8-9,11-16": "Upsample",
    "8,12-18": "GreaterOrEqual",
    "8-16": "AffineGrid",
    "8-17": "ReduceL1 ReduceL2",
    "8-18": """
        Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil
        Celu Clip Concat ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace Det Div Dropout
        Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm
        GlobalAveragePool GlobalLpPool GlobalMaxPool Greater Hardmax Identity If InstanceNormalization LRN
        LSTM LeakyRelu Less LessOrEqual Log LogSoftmax LpPool MatMul Max MaxPool Mean Min Mul Multinomial Neg
        Not Or PRelu Pad Pow RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape RoiAlign
        Round ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth
        Split Sqrt Squeeze Sub Sum Tan Tanh Tile TopK Transpose Unsqueeze Where Xor
    """,
    "9-11": "Scatter",
    "9,11-18": "MaxUnpool",
    "9-18": "Compress IsNaN MeanVarianceNormalization NonZero OneHot Shrink TfIdfVectorizer",
    "10-18": "IsInf Mod NonMaxSuppression Resize ReverseSequence ThresholdedRelu",
    "11,16-18": "GridSample",
    "11-18": """
        BitShift ConcatFromSequence ScatterElements SequenceAt SequenceConstruct SequenceEmpty SequenceErase
        SequenceInsert SequenceLength SplitToSequence Unique
    """,
    "12-18": "SoftmaxCrossEntropyLoss",
    "14-18": "HardSwish Trilu",
    "15-18": "Bernoulli CastLike",
    "17-18": "LayerNormalization",
    "18": "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Col2Im Mish",
}
# Huawei's own operators, which it registers in the default domain too.
_HUAWEIS = {
    "8-16": """
        AdaptiveAvgPool2d AdaptiveMaxPool2d BatchMatMul BatchMultiClassNMS Bucketize Corr DynSeqOuter
        EmbeddingBag GroupNormRelu Int8Conv Int8ConvRelu Int8Dequantize Int8FC Int8GivenIntTensorFill
        Int8GivenTensorFill Int8Quantize Int8Transpose MovingSumWithSigmoid PSROIPooling QuantBatchMatMul
        RoiExtractor Yolo YoloPreDetection YoloV3DetectionOutputV2 YoloV5DetectionOutput
        YoloxBoundingBoxDecode
    """,
    "8-16,18": "LSTMP",
    "8-18": """
        AdaCast BasicGRUInplaceFillWindowCache BasicLSTMInplaceFillWindowCache BoundingBoxDecode Col2im
        NPUGroupQuant PhonyConcat PhonySplit RepeatWithPad SparseToDense TransArgb
    """,
    "8-22": "AscendAntiQuant AscendDequant AscendDequantS16 AscendQuant AscendRequant AscendRequantS16",
    "9-16": "DeformableConv2D DeformableOffsets NPUDeformableConv2d",
    "11": "BlendFaceBgPartTwo",
    "11,16-18": "GridSample3D GridSampleV2",
    "11-16,19": "NPUIncreFlashAttention NPUPromptFlashAttention",
    "11-18": """
        NMSRotated NPUAddRmsNorm NPUAnchorResponseFlags NPUAntiQuant NPUAscendQuantV2 NPUBatchNms
        NPUBoundingBoxDecode NPUBoundingBoxEncode NPUCiou NPUDiou NPUDropoutWithAddSoftmax NPUDtypeCast
        NPUDynamicQuant NPUDynamicQuantV2 NPUFastGelu NPUFormatCast NPUFusedAddRmsNorm NPUFusedAttentionScore
        NPUFusedAttentionScoreFwd NPUGeglu NPUGiou NPUGridAssignPositive NPUGroupNormSilu NPUGru NPUIndexing
        NPUIou NPULstm NPULstmCell NPUMish NPUMultiHeadAttention NPUNmsV4 NPUNmsWithMask NPUOneHot
        NPUPsRoiPooling NPUQuantize NPURmsNorm NPURoiAlign NPURotaryMul NPURotaryPositionEmbedding
        NPURotatedIou NPURotatedOverlaps NPUScaledMaskedSoftmax NPUScatter NPUSignBitsPack NPUSignBitsUnpack
        NPUSlice NPUSoftmaxCrossEntropyWithLogits NPUYoloBoxesEncode RoiAlignRotated
    """,
    "11-19": "NPUMaskedSoftmaxWithRelPosBias NPUWeightQuantBatchMatmulV2",
    "13-16": "Triu",
    "17": "ResizeBicubic SwinAttentionFFN SwinAttentionScore SwinTransformerLnQKV",
}
_NPU_DOMAIN = {
    "1": """
        NPUAddRmsNorm NPUAnchorResponseFlags NPUAntiQuant NPUAscendQuantV2 NPUBatchNms NPUBoundingBoxDecode
        NPUBoundingBoxEncode NPUCiou NPUDeformableConv2d NPUDiou NPUDropoutWithAddSoftmax NPUDtypeCast
        NPUDynamicQuant NPUDynamicQuantV2 NPUFastGelu NPUFormatCast NPUFusedAddRmsNorm NPUFusedAttentionScore
        NPUFusedAttentionScoreFwd NPUGeglu NPUGeluV2 NPUGiou NPUGridAssignPositive NPUGroupNormSilu
        NPUGroupQuant NPUGru NPUIncreFlashAttention NPUIndexing NPUIou NPULstm NPULstmCell
        NPUMaskedSoftmaxWithRelPosBias NPUMish NPUMultiHeadAttention NPUNmsV4 NPUNmsWithMask NPUOneHot
        NPUPromptFlashAttention NPUPsRoiPooling NPUQuantize NPURmsNorm NPURoiAlign NPURotaryMul
        NPURotaryPositionEmbedding NPURotatedIou NPURotatedOverlaps NPUScaledMaskedSoftmax NPUScatter
        NPUSignBitsPack NPUSignBitsUnpack NPUSlice NPUSoftmaxCrossEntropyWithLogits NPUYoloBoxesEncode
        WeightQuantBatchMatmulV2
    """,
}
_MMDEPLOY_DOMAIN = {
    "1": "NMSRotated RoiAlignRotated",
}

_TABLES = ("", _STANDARD), ("", _HUAWEIS), ("npu", _NPU_DOMAIN), ("mmdeploy", _MMDEPLOY_DOMAIN)


def _opsets(spans: str) -> frozenset[int]:
    found: set[int] = set()
    for span in spans.split(","):
        first, _, last = span.partition("-")
        found.update(range(int(first), int(last or first) + 1))
    return frozenset(found)


# By domain and operator type.
OPSETS = {
    (domain, op_type): _opsets(spans)
    for domain, table in _TABLES
    for spans, op_types in table.items()
    for op_type in op_types.split()
}
