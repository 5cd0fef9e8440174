"""Random access to data that can be read only from its start, through one temporary copy for all of its episodes."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache
from pathlib import Path

from tokenloom.sources.robot.cameras.footage import stamp_files

_LOCK = threading.Lock()  # Without it, threads that miss the cache together would each write a copy.


def map_copy(source: Path, write: Callable[..., None], *arguments: Hashable) -> mmap.mmap:
    """Map the file that `write(*arguments, file)` fills. It is reused until `source` changes.

    Each map has its own position, so threads can share the copy.
    """
    with _LOCK:
        copy = _cached_copy(stamp_files([source]), write, arguments)
    return mmap.mmap(copy.file.fileno(), 0, access=mmap.ACCESS_READ)


class _Copy:
    """A temporary file that is closed when the cache drops it. Its maps stay valid."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


@lru_cache(maxsize=8)
def _cached_copy(stamp: str, write: Callable[..., None], arguments: tuple[Hashable, ...]) -> _Copy:
    copy = _Copy()
    write(*arguments, copy.file)
    copy.file.flush()
    return copy
