"""Models and expected values that the sharding tests share."""

import numpy as np
import torch
import torch.nn.functional as F

from support import TYPE_NAMES, model, normal, torch_gradients

CLASSES = 1103
LABELS = np.array([[0, -100, CLASSES - 1, 551], [552, 220, 221, 367]])
HIDDEN, WEIGHT, BIAS = normal(2, 4, 80), normal(80, CLASSES) / 4, normal(CLASSES)
FEED = {"h": HIDDEN, "t": LABELS}
LOSS = "rows = Flatten<axis = 2>(z) u = Reshape(t, flat) y = SoftmaxCrossEntropyLoss<ignore_index = -100>(rows, u)"


def loss_of(logits):
    return F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(LABELS).flatten())


def head(weight=WEIGHT, bias=BIAS, dtype=np.float32):
    return model(
        f"""({TYPE_NAMES[dtype]}[B, S, 80] h, int64[B, S] t) => (float y) {{
            a = Identity(h) p = MatMul(a, w) q = Add(p, c) z = Cast<to = 1>(q) {LOSS} }}""",
        w=weight.astype(dtype),
        c=bias.astype(dtype),
        flat=np.array([-1]),
    )


def expected(function=lambda h, w, c: loss_of(h @ w + c), **arrays):
    """The loss and its gradients, from PyTorch in float64."""
    arrays = arrays or {"h": HIDDEN, "w": WEIGHT, "c": BIAS}
    loss = function(*(torch.from_numpy(each.astype(float)) for each in arrays.values())).float().numpy()
    gradients = torch_gradients(function, *arrays.values())
    return {"y": loss, **{f"{name}_grad": gradient for name, gradient in zip(arrays, gradients, strict=True)}}
