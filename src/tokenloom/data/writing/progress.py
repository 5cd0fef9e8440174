"""The progress bar of a stage in writing a store."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.progress import progress_bar

_MEGABYTE = 1_000_000
_SHOWN_FROM_BYTES = 8 * _MEGABYTE  # Less is done before anyone would look.


@contextlib.contextmanager
def megabytes_bar(verb: str, total: int, start: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with the bytes that are done since its last call."""
    if total < _SHOWN_FROM_BYTES:
        yield lambda _: None
        return
    began, done = time.monotonic(), start

    def advance(size: int) -> None:
        nonlocal done
        done += size
        rate = max(1, done - start) / max(time.monotonic() - began, 1e-3)
        left = datetime.timedelta(seconds=round(min((total - done) / rate, 1e9)))
        shown = ceil_div(total, _MEGABYTE) if done == total else done // _MEGABYTE
        draw(shown, f"{verb} at {rate / _MEGABYTE:,.1f} MB/s  {left} left")

    with progress_bar("MB", ceil_div(total, _MEGABYTE), start // _MEGABYTE) as draw:
        yield advance


@contextlib.contextmanager
def part_of(advance: Callable[[int], None], total: int) -> Iterator[Callable[[int], None]]:
    """Advance by `total` in all, as the text of a file comes in. If the file is compressed, there is more of that."""
    left = total

    def report(size: int) -> None:
        nonlocal left
        advance(share := min(size, left // 2))
        left -= share

    yield report
    advance(left)
