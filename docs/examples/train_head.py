"""Trains an LM head on a frozen backbone, in ONNX Runtime. No step ever holds the logits."""

import onnx

import opfuse
from opfuse.models import tiny_lm

original = tiny_lm.build()
fused = opfuse.optimize(original).model
training = opfuse.grad(fused, of="loss", wrt=["head"], trainable=True).model
session = opfuse.InferenceSession(training.SerializeToString())

[head] = [onnx.numpy_helper.to_array(each) for each in original.graph.initializer if each.name == "head"]
batch = tiny_lm.sample_inputs(batch=2, seq=32)
for step in range(41):
    loss, gradient = session.run(["loss", "head_grad"], {**batch, "head": head})
    head = head - 5 * gradient
    if step % 10 == 0:
        print(f"step {step}: loss {loss:.3f}")
