"""The package's logger, which prints to the console without any logging configuration."""

import logging
import os
import sys

from tqdm import tqdm


class _ConsoleHandler(logging.Handler):
    """Prints on the main process, unless the root logger has handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and os.environ.get("RANK", "0") == "0":
            tqdm.write(self.format(record), file=sys.stderr)  # above any progress bar


logger = logging.getLogger("st_hardneg")
logger.addHandler(_ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
