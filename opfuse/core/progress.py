"""Tells whoever listens which long step is under way. The library itself prints nothing."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], object]] = ContextVar("listener", default=lambda _: None)


def step(description: str) -> None:
    listener.get()(description)
