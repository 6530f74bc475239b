"""The errors that opfuse raises on purpose."""

import difflib
from collections.abc import Iterable


class OpfuseError(Exception):
    """Bad input. The message names the file, node or option at fault."""


class BadInputsError(OpfuseError):
    """The arrays that were given do not suit the model."""


class CheckFailedError(OpfuseError):
    """The input was usable, but a check on the result failed."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def did_you_mean(word: str, choices: Iterable[str], count: int = 1) -> str:
    """A suggestion to append to a message, or nothing if no choice is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = [by_lower[each] for each in difflib.get_close_matches(word.lower(), by_lower, count)]
    return f" (did you mean {' or '.join(near)}?)" if near else ""
