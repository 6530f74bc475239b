"""The command line. Commands import the compiler only when they run, so that `--help` is instant."""

import atexit
import gc
import logging
import sys
import traceback
import warnings

from opfuse.cli.commands import app
from opfuse.cli.output import complain
from opfuse.core import signals
from opfuse.errors import CheckFailedError, OpfuseError

CHECK_FAILED = 1
BAD_INPUT = 2


def report_error(error: BaseException, where: str = "") -> None:
    if "--debug" in sys.argv[1:]:
        traceback.print_exception(error)
    unexpected = f"opfuse failed unexpectedly ({type(error).__name__}: {error}); --debug shows where"
    message = f"error: {where}{error if isinstance(error, OpfuseError) else unexpected}"
    # A name in a model may hold a line break, but a refusal is one line.
    complain(message if isinstance(error, CheckFailedError) else "\\n".join(message.splitlines()))


def main() -> None:
    atexit.register(gc.freeze)  # or Python would take a large graph apart, only to exit
    warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
    if "--debug" not in sys.argv[1:]:
        logging.getLogger("onnx_ir").addHandler(logging.NullHandler())
    try:
        with signals.cleaning_up():
            # --debug is accepted anywhere on the line.
            app([argument for argument in sys.argv[1:] if argument != "--debug"], prog_name="opfuse")
    except Exception as error:
        report_error(error)
        sys.exit(CHECK_FAILED if isinstance(error, CheckFailedError) else BAD_INPUT)
