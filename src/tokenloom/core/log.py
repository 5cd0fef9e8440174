"""Progress and warnings go to standard error, through the `tokenloom` logger."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tokenloom.core.printable import printable

_SAID_ONCE = ("tokenloom.sources", "tokenloom.checkpoint.recovery", "tokenloom.checkpoint.locate")


class _StandardError(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(_SAID_ONCE):  # A file may be read twice, but its warnings print once.
            if record.getMessage() in self._printed:
                return
            self._printed.add(record.getMessage())
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar replaces it to stay below the text.
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not end a run.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Print tokenloom's messages, unless the program has set up logging in its own way."""
    logger, handler = logging.getLogger("tokenloom"), _StandardError()
    with contextlib.ExitStack() as stack:
        if not logger.hasHandlers():
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
            if logger.level == logging.NOTSET:
                logger.setLevel(logging.INFO)
                stack.callback(logger.setLevel, logging.NOTSET)
        yield
