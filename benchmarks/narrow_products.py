"""A head and attention in bfloat16, against opfuse's own float32. Needs `opfuse[bench]`."""

from functools import partial

import cases
from harness import milliseconds, print_heading, print_row

import opfuse
from opfuse.core.graph.facts import BFLOAT16, FLOAT32
from opfuse.runtime.runner import interleaved_seconds, quiet_options

THREADS, SECONDS = 2, 10
CASES = {
    "Head 1024 x 768 x 50257": partial(cases.head, 1024, 768, 50257),
    "Attention [1, 8, 4096, 64]": partial(cases.attention, 1, 8, 4096, 64),
}


def main() -> None:
    print_heading(["Case", "float32, ms", "bfloat16, ms", "Speed"], THREADS)
    for name, build in CASES.items():
        jobs = {}
        for dtype in FLOAT32, BFLOAT16:
            case = build(dtype)
            fused = opfuse.optimize(case.model, verify=False).model
            session = opfuse.InferenceSession(fused, quiet_options(THREADS))
            jobs[dtype.name] = partial(session.run, None, case.inputs)
        times = interleaved_seconds(jobs, SECONDS)
        wide, narrow = times[FLOAT32.name], times[BFLOAT16.name]
        print_row([name, milliseconds(wide), milliseconds(narrow), f"{wide / narrow:.2f}x"])


if __name__ == "__main__":
    main()
