"""What is wrong with a kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    # A rule of docs/twin.md.
    rule: str
    message: str
    # Relative to the export's folder.
    file: str = ""
    line: int = 0
    call: str = ""
    # The shapes, and the core, on which it showed.
    setting: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        text = ": ".join(each for each in (place, f"[{self.rule}] {self.call}".strip(), self.message) if each)
        return f"{text} ({self.setting})" if self.setting else text


class FaultsFoundError(Exception):
    def __init__(self, *faults: Fault) -> None:
        super().__init__("\n".join(map(str, faults)))
        self.faults = faults
