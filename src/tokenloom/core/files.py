"""Writes that a kill or a power cut cannot tear, and versioned JSON records with checksums."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenloom.core.errors import DamagedError, InputError
from tokenloom.core.fingerprints import file_fingerprint, fingerprint

_PARTIAL = ".partial"
_HUB_BLOB = re.compile(r".*/blobs/(\w\w/)?[0-9a-f]{40,64}")  # Every file in the Hugging Face cache links to one.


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
def staged(target: Path) -> Iterator[Path]:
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
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def discard(folder: Path) -> None:
    """Delete a folder so that a kill cannot leave half of it under its own name."""
    doomed = _partial(folder.with_name(f"{folder.name}.old"))
    _delete(doomed)
    _delete(folder.rename(doomed))


def sweep(folder: Path) -> None:
    """Delete what a killed `staged` or `discard` left in `folder`."""
    for path in folder.glob(f".*{_PARTIAL}"):
        _delete(path)


def unused_name(path: Path) -> Path:
    """`path`, or the first of path-2, path-3, ... that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def write_record(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Write JSON that names its format and version, and carries a checksum of itself."""
    record = json.loads(json.dumps({"format": f"tokenloom.{kind}", "version": version, **content}))
    write_text(path, json.dumps({**record, "checksum": fingerprint(record)}, indent=2) + "\n")


def read_record(path: Path, kind: str, version: int, shape: Any = dict) -> dict[str, Any]:
    """The content given to `write_record`. Damage, another format or a newer version is refused.

    Anyone can compute a checksum, so the content must also have the `shape` that `check_shape` takes.
    """
    confine(path.parent, [path])
    try:
        record = json.loads(path.read_bytes())
        intact = isinstance(record, dict) and record.pop("checksum", None) == fingerprint(record)
    except (FileNotFoundError, IsADirectoryError):
        raise DamagedError(f"{path} is missing.") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{path} is damaged: it is not valid JSON.") from None
    if not intact:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    if record.pop("format", None) != f"tokenloom.{kind}":
        raise InputError(f"{path} is not a tokenloom {kind}.")
    if (found := record.pop("version", None)) not in range(1, version + 1):
        raise InputError(
            f"{path} has {kind} format {found}, and this tokenloom reads up to {version}. Upgrade tokenloom."
        )
    check_shape(record, shape, path)
    return record


def check_shape(value: Any, shape: Any, path: Path, key: str = "content") -> None:
    """A shape is a type, [the items' shape], or {key: shape}. "key?" may be absent or null, and "*" is every key."""
    kind: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        raise DamagedError(f"{path} is damaged: its {key} cannot be {value!r:.60}.")
    for item in value if isinstance(shape, list) else ():
        check_shape(item, shape[0], path, key)
    for pattern, inner in shape.items() if isinstance(shape, dict) else ():
        for name in value if pattern == "*" else [pattern.rstrip("?")]:
            if value.get(name) is not None or not pattern.endswith("?"):
                check_shape(value.get(name), inner, path, name)


def confine(folder: Path, paths: Iterable[Path]) -> None:
    """Refuse links that lead out of `folder`, and pipes and devices, which never end."""
    for path in paths:
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(os.path.realpath(folder)) and not _HUB_BLOB.fullmatch(target.as_posix()):
            raise DamagedError(f"{path} leads outside its folder. Put a copy of the file in its place.")
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise DamagedError(f"{path} is not a plain file.")


def read_object(path: Path) -> dict[str, Any]:
    """Someone else's JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def checksums(folder: Path) -> dict[str, str]:
    """The fingerprint of each file under `folder`, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_fingerprint(path) for path in files}


def verify(folder: Path, expected: Mapping[str, str]) -> None:
    """Raise `DamagedError` unless each file in `expected` lies in `folder` and has its checksum."""
    for name, checksum in expected.items():
        path = folder / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not os.path.isfile(path):  # noqa: PTH113 (any name)
            raise DamagedError(f"{path} is missing.")
        confine(folder, [path])
        if file_fingerprint(path) != checksum:
            raise DamagedError(f"{path} is damaged: it does not match its checksum.")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{_PARTIAL}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
