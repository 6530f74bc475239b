"""Converting to float16 and quantising, before and after fusing."""

import numpy as np
import onnx
import pytest

import opfuse
from support import BACKENDS, affine_model, assert_close, labels, model, normal, operators, run_stock

float16 = pytest.importorskip("onnxruntime.transformers.float16")

LOSS = model("(float[N, 16] x, int64[N] t) => (float y) { y = SoftmaxCrossEntropyLoss(x, t) }")
HEAD = model(
    "(float[N, 16] x, int64[N] t) => (float y) { z = MatMul(x, w) y = SoftmaxCrossEntropyLoss(z, t) }",
    w=normal(16, 50) / 4,
)
FEED = {"x": normal(4, 16), "t": labels(16, 4)}


def fused(original):
    return opfuse.optimize(original, verify=False).model


def halved(proto, keep_io_types):
    copy = onnx.load_from_string(proto.SerializeToString())
    return float16.convert_float_to_float16(copy, keep_io_types=keep_io_types)


def assert_like(original, run, feed, keep_io_types):
    dtype = np.float32 if keep_io_types else np.float16
    [got] = run({**feed, "x": feed["x"].astype(dtype)})
    assert_close(got, run_stock(original, feed)[0].astype(dtype), 1e-2)


@pytest.mark.parametrize("keep_io_types", [False, True])
@pytest.mark.parametrize("original", [LOSS, HEAD], ids=["loss", "head"])
def test_a_loss_converted_after_fusing_is_refused_with_cures_that_work(original, keep_io_types):
    late, early = halved(fused(original), keep_io_types), halved(original, keep_io_types)
    attempts = [opfuse.optimize, opfuse.expand, lambda source: opfuse.verify(early, source)]
    attempts += [lambda source, each=each: opfuse.InferenceSession(source, None, each) for each in BACKENDS]
    for attempt in attempts:
        with pytest.raises(opfuse.OpfuseError, match=r"converted to float16 after .* `opfuse expand`"):
            attempt(late.SerializeToString())
    for cured in fused(early), halved(opfuse.expand(fused(original)).model, keep_io_types):
        assert_like(original, lambda feed, cured=cured: run_stock(cured, feed), FEED, keep_io_types)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_scale_converted_after_fusing_still_works(keep_io_types):
    late = halved(fused(affine_model()), keep_io_types)
    sources = late.SerializeToString(), fused(late), opfuse.expand(late).model
    for session in (opfuse.InferenceSession(each, None, backend) for each in sources for backend in BACKENDS):
        assert_like(
            affine_model(), lambda feed, s=session: s.run(None, feed), {"x": normal(2, 3, 4)}, keep_io_types
        )


def test_a_quantiser_reaches_the_head_only_before_fusing_or_after_expanding(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")

    def quantised(proto):
        onnx.save(proto, tmp_path / "in.onnx")
        quantization.quantize_dynamic(tmp_path / "in.onnx", tmp_path / "out.onnx")
        return onnx.load(tmp_path / "out.onnx")

    results = quantised(fused(HEAD)), fused(quantised(HEAD)), quantised(opfuse.expand(fused(HEAD)).model)
    assert [operators(each)["MatMulInteger"] for each in results] == [0, 1, 1]
    for result in results:
        assert_close(opfuse.InferenceSession(result).run(None, FEED)[0], run_stock(HEAD, FEED)[0], 2e-2)
