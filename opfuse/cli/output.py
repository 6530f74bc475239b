"""Printing. A model's names are shown as plain text, never as markup or terminal codes."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opfuse.core import progress

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _plain(text: object) -> str:
    escaped = _CONTROL.sub(lambda found: repr(found[0])[1:-1], str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: object = "", style: str = "") -> None:
    Console(soft_wrap=True).print(Text(_plain(text), style))


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """A spinner with the current step, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status("Starting") as status:
        token = progress.listener.set(lambda text: status.update(Text(_plain(text))))
        try:
            yield
        finally:
            progress.listener.reset(token)


def complain(text: object) -> None:
    print(_plain(text), file=sys.stderr)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if numeric and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_plain(cell)) for cell in row))
    console = Console()
    Console(width=None if console.is_terminal else 140).print(table)


def show_counts(before: Mapping[str, int], after: Mapping[str, int]) -> None:
    """The operators whose number changed."""
    counts = {name: (before.get(name, 0), after.get(name, 0)) for name in sorted({*before, *after})}
    counts = {name: pair for name, pair in counts.items() if pair[0] != pair[1]}
    counts["all nodes"] = sum(before.values()), sum(after.values())
    rows = [(name, old, new, f"{new - old:+}") for name, (old, new) in counts.items()]
    show_table(("Operator", "Before", "After", "Change"), rows, numeric=True)
