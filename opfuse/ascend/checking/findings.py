"""What a check has to say."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Finding:
    entry: str
    field: str
    message: str
    # ATC's error code. Empty where its parser would accept the file.
    code: str = ""
    is_error: bool = True

    def __str__(self) -> str:
        verdict = self.code or ("error, though ATC's parser accepts it" if self.is_error else "warning")
        return f"{', '.join(filter(None, (self.entry, self.field)))}: {self.message} [{verdict}]"


@dataclass(frozen=True)
class Place:
    """A field of an entry, and the list that findings about it go to."""

    findings: list[Finding]
    entry: str
    path: str = ""

    def __truediv__(self, key: str | int) -> "Place":
        step = f"[{key}]" if isinstance(key, int) else f".{key}" if self.path else key
        return replace(self, path=self.path + step)

    def error(self, message: str, code: str = "") -> None:
        self.findings.append(Finding(self.entry, self.path, message, code))

    def warn(self, message: str) -> None:
        self.findings.append(Finding(self.entry, self.path, message, is_error=False))


@dataclass(frozen=True)
class Checked:
    findings: list[Finding] = field(default_factory=list)
    # The file that each entry without errors compiles to.
    om_names: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]
