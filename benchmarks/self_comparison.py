"""How often `opfuse bench` finds no difference between a model and itself. It should be 19 times in 20."""

import argparse
import re
import subprocess
import sys

from harness import print_heading, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `opfuse bench`.")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--threads", default="2")
    arguments, others = parser.parse_known_args()
    print_heading(["Model", "Trials", "Same time", "Same memory", "Median interval"], arguments.threads)
    for model in arguments.models:
        command = [sys.executable, "-m", "opfuse", "bench", model, model, "--threads", arguments.threads]
        outputs = [subprocess.check_output([*command, *others], text=True) for _ in range(arguments.trials)]
        text = "".join(outputs)
        intervals = sorted(
            re.findall(r"([\d.]+)x to ([\d.]+)x", text), key=lambda x: float(x[1]) - float(x[0])
        )
        counts = text.count("no measurable difference"), text.count("within the noise")
        print_row([model, len(outputs), *counts, " to ".join(intervals[len(intervals) // 2])])


if __name__ == "__main__":
    main()
