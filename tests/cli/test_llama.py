"""Every command on a fused Llama-style model, against PyTorch."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import opfuse
from support import assert_close, fused_nodes, labels, model, normal, operators, run_stock, torch_gradients

FUSED = (
    *("RmsNorm", "AddRmsNorm", "RotaryPositionEmbedding", "Attention", "SwiGlu"),
    *("FusedLinearOnlineMaxSum", "FusedCrossEntropyLossWithMaxSum"),
)


def check_commands(cli, feed, loss, gradients, *sizes):
    """Takes m.onnx through the commands, and gives the fused model's node counts."""

    def run(*arguments):
        done = cli(*arguments)
        assert done.status == 0, done.err
        return done.out

    assert "Verified" in run("optimize", "m.onnx", "-o", "fused.onnx")
    np.savez("in.npz", **feed)
    run("verify", "m.onnx", "fused.onnx", "--inputs", "in.npz")

    run("expand", "fused.onnx", "-o", "plain.onnx")
    assert not fused_nodes(onnx.load("plain.onnx", load_external_data=False))
    assert_close(run_stock("plain.onnx", feed)[0], loss, 1e-4)

    run("grad", "fused.onnx", "-o", "grad.onnx", "--of", "loss", "--wrt", ",".join(gradients))
    results = opfuse.InferenceSession("grad.onnx").run([f"{name}_grad" for name in gradients], feed)
    for got, want in zip(results, gradients.values(), strict=True):
        scale = np.abs(want).max()
        assert_close(got / scale, want / scale, 2e-4)

    run("shard", "fused.onnx", "-o", "shards", "--ranks", 2)
    run("verify", "m.onnx", "shards", "--inputs", "in.npz")

    run("atc", "fused.onnx", "-o", "atc", "--soc", "Ascend910B3", *sizes)
    manifest = Path("atc/manifest.json").read_text()
    assert all(f'"{name}"' in manifest for name in ("RmsNorm", "AddRmsNorm", "SwiGlu"))
    assert_close(run_stock("atc/whole_model/expanded.onnx", feed)[0], loss, 1e-4)
    return operators(onnx.load("fused.onnx", load_external_data=False))


def norm(x, y):
    return f"""{y}1 = Pow({x}, two) {y}2 = ReduceMean<axes=[-1]>({y}1) {y}3 = Add({y}2, epsilon)
        {y}4 = Sqrt({y}3) {y}5 = Div({x}, {y}4) {y} = Mul(gamma, {y}5)"""


BLOCK = f"""(float[2, 4, 8] x, float[2, 1, 4, 4] mask, int64[8] labels) => (float loss) {{
    {norm("x", "n")} projected = MatMul(n, w) heads = Reshape(projected, in_heads)
    v = Transpose<perm=[0, 2, 1, 3]>(heads)
    a, b = Split<axis=-1>(v) minus = Neg(b) turned = Concat<axis=-1>(minus, a)
    first = Mul(v, cos) second = Mul(turned, sin) q = Add(first, second)
    k = Transpose<perm=[0, 1, 3, 2]>(q) scores = MatMul(q, k) masked = Add(scores, mask) p = Softmax(masked)
    mixed = MatMul(p, v) back = Transpose<perm=[0, 2, 1, 3]>(mixed) merged = Reshape(back, in_rows)
    h = Add(x, merged) {norm("h", "m")}
    gate = MatMul(m, w) curve = Sigmoid(gate) silu = Mul(gate, curve) y = Mul(silu, m)
    rows = Flatten<axis=2>(y) logits = MatMul(rows, head) loss = SoftmaxCrossEntropyLoss(logits, labels) }}"""


def test_a_block(cli):
    x, target, cos, sin = normal(2, 4, 8), labels(40, 8), normal(4, 4), normal(4, 4, seed=1)
    mask = np.triu(np.full((2, 1, 4, 4), -1e4, np.float32), 1)
    weights = {"w": normal(8, 8) / 4, "gamma": normal(8), "head": normal(8, 40)}
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-6), "cos": cos, "sin": sin}
    onnx.save(model(BLOCK, 17, in_heads=[2, 4, 2, 4], in_rows=[2, 4, 8], **constants, **weights), "m.onnx")

    def loss(w, gamma, head):
        functions, start = torch.nn.functional, torch.tensor(x).to(w.dtype)
        v = (functions.rms_norm(start, [8], gamma, 1e-6) @ w).reshape(2, 4, 2, 4).transpose(1, 2)
        q = v * torch.tensor(cos) + torch.cat([-v[..., 2:], v[..., :2]], -1) * torch.tensor(sin)
        mixed = functions.scaled_dot_product_attention(q, q, v, is_causal=True, scale=1)
        m = functions.rms_norm(start + mixed.transpose(1, 2).flatten(2), [8], gamma, 1e-6)
        return functions.cross_entropy((functions.silu(m @ w) * m).flatten(0, 1) @ head, torch.tensor(target))

    gradients = dict(zip(weights, torch_gradients(loss, *weights.values()), strict=True))
    expected = loss(*map(torch.tensor, weights.values())).numpy()
    counts = check_commands(cli, {"x": x, "mask": mask, "labels": target}, expected, gradients)
    assert [counts[name] for name in FUSED] == [1] * len(FUSED)


@pytest.mark.pretrained
def test_smollm2(cli):
    from opfuse.models import causal_lm

    module = causal_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct", "sdpa")
    causal_lm.export(module, Path("m.onnx"), "torchscript")
    ids = labels(49152, 1, 16)
    loss = module(torch.tensor(ids), torch.tensor(ids))
    loss.backward()
    layer = module.lm.model.layers[0]
    # The exporter stores a projection's weight transposed, under a name of its own.
    nodes = onnx.load("m.onnx").graph.node
    [projection] = [node.input[1] for node in nodes if node.name.endswith("layers.0/self_attn/q_proj/MatMul")]
    gradients = {
        projection: layer.self_attn.q_proj.weight.grad.numpy().T,
        "lm.model.layers.0.input_layernorm.weight": layer.input_layernorm.weight.grad.numpy(),
    }
    sizes = "--dim", "batch=1", "--dim", "seq=16"
    counts = check_commands(cli, {"input_ids": ids, "labels": ids}, loss.detach().numpy(), gradients, *sizes)
    assert [counts[name] for name in FUSED] == [1, 60, 60, 30, 30, 1, 1]
