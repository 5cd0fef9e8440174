"""Checking a stored folder: the checksums of its files, and that none of them leads outside it."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tokenloom.core.errors import DamagedError
from tokenloom.core.fingerprints import file_fingerprint

_HUB_BLOB = re.compile(r".*/blobs/(\w\w/)?[0-9a-f]{40,64}")  # Every file in the Hugging Face cache links to one.


def confine(folder: Path, paths: Iterable[Path]) -> None:
    """Refuse links that lead out of `folder`, and pipes and devices, which never end."""
    for path in paths:
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(os.path.realpath(folder)) and not _HUB_BLOB.fullmatch(target.as_posix()):
            raise DamagedError(f"{path} leads outside its folder. Put a copy of the file in its place.")
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise DamagedError(f"{path} is not a plain file.")


def checksums(folder: Path) -> dict[str, str]:
    """The fingerprint of each file under `folder`, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_fingerprint(path) for path in files}


def verify_checksums(folder: Path, expected: Mapping[str, str]) -> None:
    """Raise `DamagedError` unless each file in `expected` lies in `folder` and has its checksum."""
    for name, checksum in expected.items():
        path = folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not os.path.isfile(path):  # noqa: PTH113 (any name)
            raise DamagedError(f"{path} is missing.")
        confine(folder, [path])
        if file_fingerprint(path) != checksum:
            raise DamagedError(f"{path} is damaged: it does not match its checksum.")
