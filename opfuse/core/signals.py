"""Lets clean-up code run when the process is asked to end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

_ENDING = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    earlier = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each)


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then end the process as they would have.

    A signal that the program handles or ignores is left to it.
    """
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the clean-up short
            raise KeyboardInterrupt

    try:
        with _handled([each for each in _ENDING if signal.getsignal(each) == signal.SIG_DFL], interrupt):
            yield
    finally:
        if received:
            signal.signal(received[0], signal.SIG_DFL)
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # a container's first process outlives its own signal


def end_at_once() -> None:
    """Undo `cleaning_up`, before native code that may never return to run a Python handler."""
    for number in _ENDING:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP wait until the block is over."""
    received: list[int] = []
    numbers = [each for each in (signal.SIGINT, *_ENDING) if signal.getsignal(each) is not None]
    try:
        with _handled(numbers, lambda number, _: received.append(number)):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
