"""The optimiser's own time and peak memory, against other ONNX optimisers and against model size."""

import argparse
import os
import tempfile
from pathlib import Path

import onnx
from harness import Command, measure_processes, print_heading, print_row

ORT_OFFLINE = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(sys.argv[1], options)
"""


def opfuse(source: Path, output: Path, *options: str) -> Command:
    return "-m", "opfuse", "optimize", source, "-o", output, *options


def compare(commands: dict[str, Command], rounds: int) -> None:
    for name, (seconds, peak) in measure_processes(commands, rounds).items():
        print_row([name, f"{seconds:.1f}", f"{peak:.0f}"])


def chain(path: Path, layers: int, stored_bytes: int = 0) -> Path:
    """Layers of Mul, Add, Tanh and one more node, which reads a share of the external weights if there are any."""
    width = int((stored_bytes / 4 / layers) ** 0.5) + 4
    ends = [
        onnx.helper.make_tensor_value_info(f"h{i}", onnx.TensorProto.FLOAT, ["N", width]) for i in (0, layers)
    ]
    scale = onnx.helper.make_tensor("s", onnx.TensorProto.FLOAT, [width], [0.5] * width)
    graph = onnx.helper.make_graph([], "chain", ends[:1], ends[1:], [scale])
    size = 4 * width * width
    for i in range(layers):
        graph.node.add(op_type="Mul", input=[f"h{i}", "s"], output=[f"p{i}"])
        graph.node.add(op_type="Add", input=[f"p{i}", "s"], output=[f"a{i}"])
        graph.node.add(op_type="Tanh", input=[f"a{i}"], output=[f"t{i}"])
        last = graph.node.add(
            op_type="MatMul" if stored_bytes else "Neg", input=[f"t{i}"], output=[f"h{i + 1}"]
        )
        if stored_bytes:
            last.input.append(f"w{i}")
            weight = graph.initializer.add(name=f"w{i}", data_type=scale.data_type, dims=[width, width])
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, value in ("location", f"{path.name}.data"), ("offset", i * size), ("length", size):
                weight.external_data.add(key=key, value=str(value))
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8), path
    )
    if stored_bytes:
        with open(f"{path}.data", "wb") as file:
            file.truncate(layers * size)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a large model with inline weights")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source = arguments.model
    print_heading(["Job", "Seconds", "Peak memory, MiB"], os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as name:
        folder, output = Path(name), Path(name, "out.onnx")
        commands = {
            "opfuse --no-verify": opfuse(source, output, "--no-verify"),
            "opfuse, verifying": opfuse(source, output),
            "onnxslim": ("-m", "onnxslim", source, output),
            "onnxsim": ("-m", "onnxsim", source, output),
            "ONNX Runtime, offline": ("-c", ORT_OFFLINE, source, output),
        }
        for nodes in 10_000, 100_000:
            model = chain(folder / f"{nodes}.onnx", nodes // 4)
            commands[f"opfuse --no-verify, {nodes:,} nodes"] = opfuse(model, output, "--no-verify")
        compare(commands, arguments.rounds)
        compare(
            {
                "opfuse, verifying, 5 GB of external data": opfuse(
                    chain(folder / "big.onnx", 20, 5 * 10**9), output
                )
            },
            1,
        )


if __name__ == "__main__":
    main()
