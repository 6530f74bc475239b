"""Published models against stock ONNX Runtime and OpenVINO. Needs `opfuse[bench,export]` and huggingface.co."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import measure_processes, memory, milliseconds, print_heading, print_row, session_jobs
from published import CASES, Case

import opfuse
from opfuse.runtime.runner import interleaved_seconds

COLUMNS = ("Model", "Fused", "ONNX Runtime, ms", "opfuse", "OpenVINO", "Loss - PyTorch's")
COSTS = ("Peak memory, MiB", "Start-up")


def openvino_job(case: Case, threads: int) -> dict[str, Callable[[], object]]:
    """Nothing, where OpenVINO cannot run the model."""
    sys.modules["openvino_telemetry"] = None  # or the import would send usage data
    import openvino

    # Pinning would also bind the thread that ONNX Runtime is called from.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    try:
        request = openvino.Core().compile_model(case.path, "CPU", settings).create_infer_request()
        job = partial(request.infer, case.inputs, share_inputs=True, share_outputs=True)
        job()
    except RuntimeError as error:
        print(f"OpenVINO cannot run {case.path.name}: {error}", file=sys.stderr)
        return {}
    return {"OpenVINO": job}


def speeds(case: Case, fused: Path, threads: int, seconds: float) -> list[str]:
    jobs = session_jobs(case.path, fused, case.inputs, threads) | openvino_job(case, threads)
    error = "" if case.loss is None else f"{jobs['opfuse']()[0] - case.loss:.0e}"
    times = interleaved_seconds(jobs, seconds)
    stock = times["ONNX Runtime"]
    ratios = [f"{stock / times[name]:.2f}x" if name in times else "" for name in ("opfuse", "OpenVINO")]
    return [milliseconds(stock), *ratios, error]


def start_up(original: Path, fused: Path) -> str:
    """What opening the fused model costs a fresh process, imports included, beyond opening the original."""
    program = "import {0}, sys; {0}.InferenceSession(sys.argv[1])"
    commands = {
        name: ("-c", program.format(name), path)
        for name, path in (("onnxruntime", original), ("opfuse", fused))
    }
    (stock_seconds, stock_peak), (seconds, peak) = measure_processes(commands, 3).values()
    return f"{seconds - stock_seconds:+.1f} s, {peak - stock_peak:+.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=30, help="how long to time each model")
    parser.add_argument("--only", default="", help="only models whose name contains this")
    parser.add_argument("--speed-only", action="store_true", help="leave out memory and start-up")
    parser.add_argument("--exports", type=Path, default=Path("build/exports"), help="where exports are kept")
    arguments = parser.parse_args()
    arguments.exports.mkdir(parents=True, exist_ok=True)
    cases = {name: build(arguments.exports) for name, build in CASES.items() if arguments.only in name}
    print_heading([*COLUMNS, *([] if arguments.speed_only else COSTS)], arguments.threads)
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            fused = Path(folder, "fused.onnx")
            result = opfuse.optimize(case.path, verify=False)
            result.save(fused)
            sites = Counter(each.rule for each in result.report.fused)
            row = [name, ", ".join(f"{count} {rule}" for rule, count in sites.items())]
            row += speeds(case, fused, arguments.threads, arguments.seconds)
            if not arguments.speed_only:
                row += [memory(case.path, fused, case.inputs, arguments.threads), start_up(case.path, fused)]
            print_row(row)


if __name__ == "__main__":
    main()
