"""Atomic writes and deletions, which a kill or a power cut cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL = ".partial"


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Give a path to write a file or folder to. It becomes `target` whole, or not at all.

    Staging is beside the target: a rename is atomic only within one file system, and a
    temporary disk may be too small.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(target)
    _delete(partial)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        partial.replace(target)
        sync(target.parent)
    finally:
        _delete(partial)


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically."""
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def discard(folder: Path) -> None:
    """Delete a folder so that a kill cannot leave half of it under its own name. Of a link, only the link goes."""
    renamed = _partial(folder.with_name(f"{folder.name}.old"))
    _delete(renamed)
    _delete(folder.rename(renamed))


def sweep(folder: Path) -> None:
    """Delete what a killed `atomic_write` or `discard` left in `folder`."""
    for path in folder.glob(f".*{_PARTIAL}"):
        _delete(path)


def unused_name(path: Path) -> Path:
    """`path`, or the first of path-2, path-3, ... that does not exist."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def rename_aside(path: Path, prefix: str) -> Path:
    """Keep a file or folder under the name PREFIX-NAME, and return its new path."""
    return path.rename(unused_name(path.with_name(f"{prefix}-{path.name}")))


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{_PARTIAL}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
