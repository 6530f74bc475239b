"""Keeps Python's garbage collector away from a large graph while it is built or rewritten."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The collector would walk the whole graph again and again, and find next to nothing.

    Reference counts still free everything that is in no cycle, weights included.
    """
    if not gc.isenabled():  # whoever turned it off, in any thread, turns it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
