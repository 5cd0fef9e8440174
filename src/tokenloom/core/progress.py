"""A progress bar on a terminal, or plain lines in a log file."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tokenloom.core.printable import printable

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_bar(unit: str, total: int, start: int) -> Iterator[Callable[[int, str], None]]:
    """Gives the function to call with the units that are done so far, and a text to show beside them."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich import console, progress

        description = progress.TextColumn("{task.description}", markup=False)
        columns = progress.MofNCompleteColumn(), progress.BarColumn(None), description
        with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task("", total=total, completed=start)
            yield lambda done, text: bar.update(task, completed=done, description=printable(text))
        return
    due = 0.0

    def draw(done: int, text: str) -> None:
        nonlocal due
        if time.monotonic() >= due or done == total:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info(f"{unit} {done:,}/{total:,}  {text}")

    yield draw
