"""What `opfuse twin` prints."""

from pathlib import Path

from opfuse.ascend.twin import Checked, TwinFailedError, TwinReport, twin
from opfuse.cli.output import say, show_table, showing_progress
from opfuse.errors import counted


def _result(checked: Checked) -> str:
    return f"failed: {checked.faults[0].rule}" if checked.faults else "passed"


def _show(report: TwinReport) -> None:
    rows = [(each.type, each.cases, each.elements, _result(each)) for each in report.operators]
    show_table(("Operator", "Cases", "Elements", "Result"), rows)


def run_twin(folder: Path, time_limit: float) -> None:
    try:
        with showing_progress():
            report = twin(folder, time_limit)
    except TwinFailedError as error:
        _show(error.report)
        raise
    _show(report)
    say(f"{counted(len(report.operators), 'operator')} matched NumPy on a CPU stand-in for {report.soc}.")
