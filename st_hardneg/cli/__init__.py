"""The `st-hardneg` command."""

import gc
import os
import signal
import sys

from st_hardneg.cli.commands import app


def main() -> None:
    """Run a command. Print an error as a message, or as a traceback if ST_HARDNEG_DEBUG is set."""
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that temporary files are removed
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections would take a third of the import time
    try:
        app(prog_name="st-hardneg")
    except Exception as error:
        if os.environ.get("ST_HARDNEG_DEBUG"):
            raise
        if isinstance(error, ValueError | TypeError | OSError):
            print(f"Error: {error}", file=sys.stderr)
        else:
            print(f"Error: {type(error).__name__}: {error}\nSet ST_HARDNEG_DEBUG=1 for a traceback.", file=sys.stderr)
        sys.exit(1)
