"""A kernel's preprocessed text as tokens."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opfuse.ascend.twin.faults import Fault

_TOKEN = re.compile(
    r""""(?:\\.|[^"\\])*"|\.?\d(?:[eEpP][-+]|[\w.'])*|'(?:\\.|[^'\\])*'|\w+|::|->|&&|\|\||[-+*/<>=!]=|\S"""
)
_LINE_MARKER = re.compile(r'# (\d+) "(.*)"([ \d]*)')


@dataclass(frozen=True)
class Token:
    text: str
    file: str
    line: int

    def fault(self, rule: str, message: str) -> Fault:
        return Fault(rule, message, self.file, self.line)


def tokens_of(preprocessed: str) -> Iterator[Token]:
    """Those of the kernel's own files. A whole #include is one token."""
    file, line, is_own = "", 0, False
    for text in preprocessed.split("\n"):
        if marker := _LINE_MARKER.fullmatch(text):
            line, file = int(marker[1]), posixpath.normpath(marker[2])
            is_own = "3" not in marker[3] and not file.startswith("<")
            continue
        if is_own:
            yield from (
                Token(each, file, line) for each in ([text] if text[:1] == "#" else _TOKEN.findall(text))
            )
        line += 1


def closing_of(words: Sequence[str], start: int) -> int:
    """Where the bracket at `start` closes."""
    opening, depth = words[start], 0
    closing = {"(": ")", "{": "}", "<": ">"}[opening]
    for index in range(start, len(words)):
        depth += (words[index] == opening) - (words[index] == closing)
        if not depth:
            return index
    return len(words) - 1
