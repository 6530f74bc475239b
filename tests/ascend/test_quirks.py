"""Each form that ATC refuses or misreads is reported, and its equivalent gives the original's answers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from opfuse.ascend import fixups, verdicts
from opfuse.core import io
from opfuse.core.inference import infer
from support import attributes, normal, operators, session_options

X = normal(2, 3, 4)
IMAGE = normal(1, 2, 5, 6)
VOLUME = normal(1, 2, 3, 4, 5)
TIES = np.float32([[1, 3, 3, 0, 0], [2, 2, 2, 2, 2]])
EXTREMES = np.float32([-np.inf, -1, np.nan, 1, np.inf])
LABELS = np.int64([[0, 2, 1, 0], [1, 0, 2, 2]])
NONE = np.float32([])


def graph(text, x, opset=17, dynamic=False, **constants):
    """A model with the input x, whose outputs are y and, if the text names it, z."""
    outputs = "y, z" if "z =" in text else "y"
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g (x) => ({outputs}) {{ {text} }}'
    )
    shape = [f"n{axis}" for axis in range(x.ndim)] if dynamic else x.shape
    dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", dtype, shape))
    for name, data in constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
    return onnx.shape_inference.infer_shapes(proto)


def run(proto, feed):
    """With one thread, since a pool costs more than these models do."""
    return onnxruntime.InferenceSession(proto.SerializeToString(), session_options(1)).run(None, feed)


def mended(source):
    model = io.load(source)
    infer(model)
    fixups.mend_nodes(model)
    return io.serialize(model).to_proto()


def listing(proto):
    return [onnx.printer.to_text(node) for node in proto.graph.node]


def objections(proto):
    return [each for each in verdicts.judge(proto) if each.verdict != "confirmed"]


def check(original, x, reference=run):
    assert objections(original)
    result = mended(original)
    assert objections(result) == []
    assert listing(mended(result)) == listing(result)
    onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    tolerance = 2e-3 if x.dtype == np.float16 else 1e-5
    for got, want in zip(run(result, {"x": x}), reference(original, {"x": x}), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
    return result


def case(text, x=X, opset=17, **constants):
    return pytest.param(text, x, opset, constants, id=f"{text}-{opset}")


FOR_ANY_SIZES = [
    case("y = Shape<start = 1>(x)"),
    case("y = Shape<start = -9, end = -1>(x)"),
    case("y = Shape<end = 0>(x)"),
    case("y = Transpose(x)"),
    case("y = Transpose(x)", np.array(2, np.float32)),
    case("y = Clip(x)"),
    case("y = Clip<min = -0.5>(x)", X.astype(np.float16), 10),
    case("y = Gemm<alpha = 0.25, beta = 3.0, transB = 1>(x, w)", X[0], w=normal(5, 4)),
    case("y = IsInf<detect_negative = 0>(x)", EXTREMES),
    case("y = IsInf<detect_positive = 0>(x)", EXTREMES),
    case("y = IsInf<detect_positive = 0, detect_negative = 0>(x)", EXTREMES),
    case("y = Selu<alpha = 2.0, gamma = 3.0>(x)"),
    case("y, z = Dropout(x, ratio, training)", ratio=np.float32(0.5), training=False),
    case("y = EyeLike(x)", LABELS),
    case("s = Shape(x) y = ConstantOfShape<value = bool[1] {1}>(s)"),
    case("y = DepthToSpace<blocksize = 1>(x)", IMAGE),
    case("y = Concat<axis = -1>(none, x, none)", none=np.zeros((2, 3, 0), np.float32)),
    case("y, z = Split<axis = 1, num_outputs = 2>(x)", opset=18),
    case('y = Pad(x, pads, "", axes)', opset=18, pads=[1, 0, 2, 3], axes=[-1, 0]),
    case("y = GatherND<batch_dims = 1>(w, x)", np.int64([[[0], [-1]], [[2], [1]]]), w=X),
    case("y = GatherND<batch_dims = 2>(w, x)", np.int64([[[0], [3], [1]], [[2], [1], [-2]]]), w=X),
    case("y = OneHot<axis = 1>(x, n, v)", np.int64([[-4, -3, -1], [0, 2, 3]]), n=3, v=np.float32([2, 5])),
    case("n = ReduceMax<keepdims = 0>(x) y = OneHot(x, n, v)", LABELS, v=np.float32([0, 1])),
    case("y = ArgMax<axis = 1, select_last_index = 1>(x)", TIES),
    case("y = ArgMin<axis = -1, keepdims = 0, select_last_index = 1>(x)", TIES),
    case("y, z = TopK(x, k)", k=[2]),
    case("y = ReduceSumSquare<axes = [1]>(x)"),
    *(case(f"y = Reduce{kind}(x, a)", abs(X), 18, a=[0, -1]) for kind in ("L1", "L2", "LogSum", "SumSquare")),
    *(case(f"y = {kind}(x)", opset=12) for kind in ("Hardmax", "LogSoftmax", "Softmax")),
    case("y = LogSoftmax<axis = 0>(x)", opset=11),
    case("y = SoftmaxCrossEntropyLoss(x, labels)", labels=LABELS),
    case("y, z = SoftmaxCrossEntropyLoss(x, labels, w)", labels=LABELS.astype(np.int32), w=abs(normal(3))),
    case("y = NegativeLogLikelihoodLoss(x, labels)", labels=LABELS),
    case("y = NegativeLogLikelihoodLoss<ignore_index = 2>(x, labels, w)", labels=LABELS, w=abs(normal(3))),
    case(
        'y = NegativeLogLikelihoodLoss<reduction = "none", ignore_index = -5>(x, t)',
        t=np.where(LABELS, LABELS, -5),
    ),
    case("y = LayerNormalization(x, w)", X.astype(np.float16), w=normal(4, dtype=np.float16)),
    case("y = Conv(x, w)", IMAGE, w=normal(3, 2, 2, 3)),
    case('y = Conv<auto_pad = "SAME_UPPER", dilations = [1, 1, 1]>(x, w)', VOLUME, w=normal(1, 2, 2, 3, 4)),
    case("y = ConvTranspose<strides = [2, 1]>(x, w)", IMAGE, w=normal(2, 1, 2, 3)),
    *(
        case(f'y = ConvTranspose<auto_pad = "{mode}", strides = [2, 2]>(x, w)', IMAGE, w=normal(2, 1, 3, 4))
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    case('y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [2, 4]>(x)', IMAGE),
    case("y, unread = MaxPool<kernel_shape = [2, 2], storage_order = 1>(x)", IMAGE),
    case("y = MaxPool<kernel_shape = [2, 2], dilations = [2, 3], pads = [1, 0, 0, 1]>(x)", IMAGE),
    case("y = MaxPool<kernel_shape = [256], strides = [7], ceil_mode = 1>(x)", normal(1, 1, 300)),
    *(case("y = GlobalMaxPool(x)", x, opset) for x in (X, VOLUME) for opset in (17, 18)),
    case("y = GridSample(x, grid)", IMAGE, grid=normal(1, 2, 2, 2)),
    case('y = Resize(x, "", scales)', IMAGE, scales=np.float32([1, 1, 2, 3])),
    case('s = Shape(x) sizes = Mul(s, by) y = Resize(x, "", "", sizes)', IMAGE, by=[1, 1, 2, 4]),
]
FOR_FIXED_SIZES = [
    case("y = ReduceMean<keepdims = 0>(x, axes)", opset=18, axes=[0, 2]),
    *(
        case(f'y = {kind}<auto_pad = "SAME_LOWER", kernel_shape = [2, 3], strides = [2, 2]>(x)', IMAGE)
        for kind in ("AveragePool", "LpPool", "MaxPool")
    ),
    case(
        'y = AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [2, 2, 2], count_include_pad = 1>(x)', VOLUME
    ),
    *(
        case(
            f"y = ConvTranspose<output_shape = {sizes}, strides = [2, 2]>(x, w)", IMAGE, w=normal(2, 1, 3, 3)
        )
        for sizes in ([10, 11], [12, 13])
    ),
    case('y = Resize(x, "", scales)', scales=np.float32([1, 2, 0.6])),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("text", "x", "opset", "constants"), FOR_ANY_SIZES)
def test_the_equivalent_holds_for_any_sizes(text, x, opset, constants, dynamic):
    check(graph(text, x, opset, dynamic, **constants), x)


@pytest.mark.parametrize(("text", "x", "opset", "constants"), FOR_FIXED_SIZES)
def test_the_equivalent_holds_for_fixed_sizes(text, x, opset, constants):
    check(graph(text, x, opset, **constants), x)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
def test_resize_picks_the_same_pixels(coordinates, rounding):
    node = f'y = Resize<coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}">'
    check(graph(node + '(x, "", scales)', IMAGE, scales=np.float32([1, 1, 1.5, 0.5])), IMAGE)
    check(graph(node + '(x, "", "", sizes)', IMAGE, sizes=[1, 3, 1, 9]), IMAGE)
    doubled = graph(node + '(x, "", scales)', IMAGE, scales=np.float32([1, 1, 2, 2]))
    np.testing.assert_array_equal(*(run(each, {"x": IMAGE}) for each in (mended(doubled), doubled)))


def test_a_whole_scale_stays_a_resize_that_floors():
    [node] = mended(graph('y = Resize(x, "", s)', IMAGE, s=np.float32([1, 1, 2, 2]))).graph.node
    assert attributes(node) == {"coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}


@pytest.mark.parametrize(("kind", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_gets_its_time_axis_first(kind, gates):
    weights = {"w": normal(1, gates * 5, 4), "r": normal(1, gates * 5, 5)}
    original = graph(f"y, z = {kind}<hidden_size = 5, layout = 1>(x, w, r)", X, **weights)
    check(original, X, lambda proto, feed: ReferenceEvaluator(proto).run(None, feed))


def test_an_even_window_of_channels_reaches_further_on_than_back():
    x = normal(1, 5, 2, 2)
    sums = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    check(graph("y = LRN<size = 4, alpha = 2.0>(x)", x), x, lambda *_: [x / (1 + sums / 2) ** 0.75])


def test_samples_are_drawn_as_int32():
    certain = np.float32([[-1e9, 0, -1e9]])
    check(graph("y = Multinomial<dtype = 7>(x)", certain), certain)


@pytest.mark.parametrize(
    ("text", "x", "opset", "constants"),
    [
        case("y, z = MaxPool<kernel_shape = [2, 2]>(x)", IMAGE),
        case('y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [2, 2], strides = [2, 2]>(x)', IMAGE),
        case("y = LpPool<kernel_shape = [2, 2], ceil_mode = 1>(x)", IMAGE, 18),
        case('y = Resize(x, "", scales)', IMAGE, scales=np.float32([1, 1, 1.5, 1.5])),
        case('y = Resize<mode = "cubic", cubic_coeff_a = -0.5>(x, "", s)', IMAGE, s=np.float32([1, 1, 2, 2])),
        case("y = ReduceMax(x, axes)", opset=18, axes=[1]),
        case('y = ScatterND<reduction = "add">(x, i, u)', i=[[0]], u=X[:1]),
        case("y = Dropout(x, ratio, training)", ratio=np.float32(0.5), training=True),
        case("y, z = Unique(x)"),
        case(
            "y = GRU<hidden_size = 1, linear_before_reset = 1>(x, w, r)", w=normal(1, 3, 4), r=normal(1, 3, 1)
        ),
    ],
)
def test_a_form_with_no_proven_equivalent_stays_and_is_refused(text, x, opset, constants):
    original = graph(text, x, opset, dynamic=True, **constants)
    result = mended(original)
    assert listing(result) == listing(original)
    [verdict] = objections(result)
    assert verdict.verdict == "refused"
    assert verdict.cure


@pytest.mark.parametrize(
    ("text", "x", "opset", "constants"),
    [
        case("y = Shape<start = 0>(x)"),
        case("y = Gemm<alpha = 2.0>(x, w, c)", X[0], w=normal(4, 5), c=normal(5)),
        case("y = LogSoftmax<axis = 2>(x)", opset=11),
        case("y = LogSoftmax<axis = 1>(x)", opset=13),
        case("y = Mod(x, x)", LABELS.astype(np.uint8)),
        case("y = ReduceSum(x, axes)", opset=18, axes=[1]),
        case('y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2, 2]>(x)', IMAGE),
        case('y = Clip(x, "", top)', top=np.float32(1)),
        case("y = Selu<alpha = 1.67326319>(x)"),
        case("y = LayerNormalization(x, w)", w=normal(4)),
        case(
            'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, none, s)',
            IMAGE,
            11,
            none=NONE,
            s=np.float32([1, 1, 2, 2]),
        ),
    ],
)
def test_a_form_that_is_read_rightly_is_left_alone(text, x, opset, constants):
    original = graph(text, x, opset, **constants)
    assert objections(original) == []
    assert listing(mended(original)) == listing(original)


def test_a_mended_node_keeps_its_name():
    original = graph("[extent] s = Shape<start = 1>(x) [turn] y = Transpose(x) z = Neg(s)", X)
    names = {node.op_type: node.name for node in mended(original).graph.node}
    assert (names["Shape"], names["Transpose"]) == ("extent", "turn")


def test_branches_read_what_they_capture_and_hold_no_weights(tmp_path):
    text = """
        total = ReduceSum<keepdims = 0>(x)
        go = Greater(total, zero)
        far = Greater(total, limit)
        y = If(go) <
            then_branch = a () => (float[300] inner) {
                inner = If(far) <
                    then_branch = b () => (float[300] p) { p = Mul(x, w) },
                    else_branch = c () => (float[300] q) { q = Transpose(x) }
                >
            },
            else_branch = d () => (float[300] r) { r = Neg(w) }
        >"""
    x = np.ones(300, np.float32)
    original = graph(text, x, zero=np.float32(0), limit=np.float32(500))
    outer, other = (each.g for each in original.graph.node[-1].attribute)
    outer.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(normal(300, seed=1), "w"))
    other.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(x * 7))
    )
    for scale in -1, 1, 2:
        result = check(original, x * scale)
    assert sum(each.dims == [300] for each in result.graph.initializer) == 2
    assert not operators(result)["Constant"]

    onnx.save(
        original, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    stored = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    assert any("external data" in each.reason for each in objections(stored))
    model = io.load(tmp_path / "m.onnx")
    infer(model)
    fixups.mend_nodes(model)
    assert objections(io.serialize(model).skeleton) == []
