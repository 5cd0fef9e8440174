"""The lock that keeps two processes from writing to one folder."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tokenloom.core.errors import InputError

LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path, patience: float, rival: str = "process") -> Iterator[None]:
    """Hold `folder`, which must exist, waiting `patience` seconds for a holder that is dying.

    The lock is the operating system's, so it ends with its process, however that ends. On a file system without
    flock, the file itself is the lock, and outlives a process that is killed. `rival` is what the refusal calls the
    holder.
    """
    path = folder / LOCK
    try:
        lock = FileLock(path).acquire(timeout=patience)
    except Timeout:
        raise InputError(
            f"Another {rival} is using {folder}. Stop it first, or give another --out. The lock is {path}"
            f"{_holder(path)}. If no such process is running, delete that file: on a file system without flock, "
            "it outlives a process that is killed."
        ) from None
    with lock:
        yield


def _holder(path: Path) -> str:
    """Where the file itself is the lock, its first two lines are the process id and the host."""
    with contextlib.suppress(OSError):
        if lines := re.match(r"(\d+)\n(.+)\n", path.read_text(errors="replace")):
            return f", held by process {lines[1]} on {lines[2]}"
    return ""
