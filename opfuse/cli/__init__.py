"""The command line. Commands import the compiler only when they run, so that `--help` is instant."""

import sys
import traceback
import warnings

from opfuse.cli.commands import app
from opfuse.cli.output import complain
from opfuse.errors import CheckFailedError, OpfuseError

CHECK_FAILED = 1
BAD_INPUT = 2


def main() -> None:
    # --debug is accepted anywhere on the line.
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    debug = len(arguments) < len(sys.argv) - 1
    warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
    try:
        app(arguments, prog_name="opfuse")
    except Exception as error:
        if debug:
            traceback.print_exc()
        if isinstance(error, OpfuseError):
            complain(f"error: {error}")
        else:
            complain(
                f"error: opfuse failed unexpectedly ({type(error).__name__}: {error}); --debug shows where"
            )
        sys.exit(CHECK_FAILED if isinstance(error, CheckFailedError) else BAD_INPUT)
