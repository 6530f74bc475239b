"""The demo's model: an embedding, a per-channel affine, a head and a cross-entropy loss."""

import numpy as np
import onnx

from opfuse.core.graph.facts import Array
from opfuse.models.text import from_text

VOCABULARY = 16000
HIDDEN = 32

_GRAPH = """(int64[batch, seq] tokens, int64[batch, seq] labels) => (float loss) {
    embedded = Gather(embedding, tokens)
    activated = Tanh(embedded)
    scaled = Mul(activated, gain)
    hidden = Add(scaled, shift)
    logits = MatMul(hidden, head)
    rows = Flatten<axis = 2>(logits)
    targets = Reshape(labels, flat)
    loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(rows, targets)
}"""


def build() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    return from_text(
        _GRAPH,
        embedding=random.standard_normal((VOCABULARY, HIDDEN), np.float32),
        gain=random.standard_normal(HIDDEN, np.float32),
        shift=random.standard_normal(HIDDEN, np.float32),
        head=random.standard_normal((HIDDEN, VOCABULARY), np.float32) / HIDDEN,
        flat=np.array([-1], np.int64),
    )


def sample_inputs(batch: int = 4, seq: int = 128) -> dict[str, Array]:
    tokens = np.random.default_rng(1).integers(0, VOCABULARY, (batch, seq), np.int64)
    labels = np.roll(tokens, -1, axis=1)
    labels[:, -1] = -100
    return {"tokens": tokens, "labels": labels}
