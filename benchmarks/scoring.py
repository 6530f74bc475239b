"""`opfuse score` on a soft-capped head, and on distilgpt2. Needs `opfuse[export]` and huggingface.co."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from harness import memory, milliseconds, print_heading, print_row, session_jobs

import opfuse
from opfuse.models import causal_lm
from opfuse.models.text import from_text
from opfuse.runtime.memory import peak_bytes
from opfuse.runtime.runner import interleaved_seconds
from opfuse.scoring import OUTPUTS

TOKENS, HIDDEN, CLASSES, THREADS = 1024, 768, 50257, 2
random = np.random.default_rng(0)


def save(model: onnx.ModelProto, path: Path) -> Path:
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def head(folder: Path, seconds: float) -> None:
    weight = random.standard_normal((HIDDEN, CLASSES), np.float32) / np.float32(HIDDEN**0.5)
    product = f"(float[N, {HIDDEN}] h) => (float[N, {CLASSES}] logits) {{ {{}} }}"
    plain = from_text(product.replace("{}", "logits = MatMul(h, w)"), w=weight)
    capped = "p = MatMul(h, w) d = Div(p, cap) t = Tanh(d) logits = Mul(t, cap)"
    source = save(
        from_text(product.replace("{}", capped), w=weight, cap=np.float32(30)), folder / "capped.onnx"
    )
    spelled = from_text(
        f"""(float[N, {HIDDEN}] h, int64[N] labels)
            => (float loss, float[N] log_prob, float[N] entropy, int64[N] argmax) {{
            {capped} logs = LogSoftmax(logits) column = Unsqueeze(labels, one)
            picked = GatherElements<axis = 1>(logs, column) log_prob = Squeeze(picked, one)
            mean = ReduceMean<keepdims = 0>(log_prob) loss = Neg(mean)
            chances = Exp(logs) terms = Mul(chances, logs)
            total = ReduceSum<keepdims = 0>(terms, one) entropy = Neg(total)
            argmax = ArgMax<axis = 1, keepdims = 0>(logits) }}""",
        w=weight,
        cap=np.float32(30),
        one=np.array([1]),
    )
    original, fused, plain_fused = (
        save(spelled, folder / "spelled.onnx"),
        folder / "all.onnx",
        folder / "loss.onnx",
    )
    opfuse.score(source, outputs=OUTPUTS, verify=False).save(fused)
    opfuse.score(save(plain, folder / "plain.onnx"), verify=False).save(plain_fused)
    feed = {
        "h": random.standard_normal((TOKENS, HIDDEN), np.float32),
        "labels": random.integers(0, CLASSES, TOKENS),
    }
    jobs = session_jobs(original, fused, feed, THREADS)
    jobs["plain"] = session_jobs(folder / "loss.onnx", plain_fused, feed, THREADS)["opfuse"]
    times = interleaved_seconds(jobs, seconds)
    print_heading(["Case", "opfuse, ms", "ONNX Runtime", "The plain fused head", "Peak memory, MiB"], THREADS)
    ratios = [f"{times[name] / times['opfuse']:.2f}" for name in ("ONNX Runtime", "plain")]
    name = f"All four scores of a soft-capped head, {TOKENS} x {HIDDEN} x {CLASSES}"
    print_row([name, milliseconds(times["opfuse"]), *ratios, memory(original, fused, feed, THREADS)])


def language_model(folder: Path) -> None:
    original, scored, without_head = folder / "lm.onnx", folder / "scored.onnx", folder / "hidden.onnx"
    causal_lm.export(causal_lm.load("distilbert/distilgpt2"), original, "torchscript", logits=True)
    opfuse.score(original, shift=True, outputs=OUTPUTS, verify=False).save(scored)
    # What the layers need by themselves: the same model, up to the input of its head.
    layers = onnx.load(scored)
    [node] = [each for each in layers.graph.node if each.op_type == "LinearRowStatistics"]
    layers.graph.ClearField("output")
    layers.graph.output.append(
        onnx.helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, None)
    )
    del layers.graph.node[list(layers.graph.node).index(node) :]
    onnx.save(layers, without_head)
    print()
    print_heading(
        ["distilgpt2, tokens", "Fetching the logits, MiB", "All four scores", "The layers alone"], THREADS
    )
    for batch in 4, 40:
        ids = random.integers(0, CLASSES, (batch, TOKENS))
        ours, alone = (
            peak_bytes(each, {"input_ids": ids, "labels": ids}, THREADS) >> 20
            for each in (scored, without_head)
        )
        stock = peak_bytes(original, {"input_ids": ids}, THREADS, stock=True) >> 20 if batch == 4 else None
        print_row(
            [f"{batch} x {TOKENS}", stock or "", f"{ours} ({ours / stock:.0%})" if stock else ours, alone]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="how long to time the head")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        head(Path(folder), arguments.seconds)
        language_model(Path(folder))


if __name__ == "__main__":
    main()
