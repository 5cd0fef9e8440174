"""The one folder walk, for text and robot data: it turns files, folders and globs into the paths to read."""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require
from tokenloom.storage.run_folder import LAUNCH, is_run, is_store

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""One file, folder or glob, or several."""


def as_paths(paths: Paths | None) -> tuple[str, ...]:
    if isinstance(paths, str | os.PathLike):
        return (os.fspath(paths),)
    return tuple(os.fspath(path) for path in paths or ())


def absolute_path(name: str) -> Path:
    """The path that a user's name for data stands for. Any name is taken, though pathlib raises on "~$a.txt"."""
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def name_paths(paths: Paths) -> str:
    """Name the paths in a message. A shell may have expanded a glob into thousands."""
    names = as_paths(paths)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


def find_paths(
    paths: Paths, is_source: Callable[[Path, bool], bool], sort_key: Callable[[Path], Any] = str
) -> tuple[list[Path], dict[Path, str]]:
    """Search each path depth first. Return the sources that they hold, and what was skipped with the reason for each.

    `is_source(entry, named)` says whether a file or folder is data. Other folders are searched in turn. `named` is
    true if the user spelled out the entry's name, or a part of it as in `*.py`. Several paths are taken as the matches
    of a glob are, since a shell may have made them of one, and a source that two of them lead to is returned once.
    """
    names = as_paths(paths)
    require(names and all(names), "--data.path is empty. Give a file, a folder or a glob.")
    targets = [Path(os.path.expanduser(name)) for name in names]  # noqa: PTH111 (pathlib raises on "~$a.txt")
    is_several = len(targets) > 1
    sources: dict[Path, Path] = {}  # Each with the target that led to it.
    skipped: dict[Path, str] = {}
    visited: set[Path] = set()

    def visit(entry: Path, target: Path, named: bool) -> None:
        if entry != target and entry.name.startswith("."):
            skipped[entry] = "hidden"
        elif (entry != target or is_several) and (reason := _never_data(entry)):
            skipped[entry] = reason
        elif is_source(entry, named):
            sources.setdefault(entry, target)  # A glob with ** matches a folder and also what is in it.
        elif not entry.is_dir():
            skipped[entry] = skipped_type(entry)
        elif entry.resolve() not in visited:  # Symbolic links can form a cycle.
            visited.add(entry.resolve())
            for child in sorted(entry.iterdir(), key=sort_key):
                visit(child, target, named=False)

    try:
        for target in sorted(map(Path.absolute, targets), key=sort_key) if is_several else targets:
            if target.exists():
                is_stored = target.is_file() or target.is_dir()
                require(is_stored, f"{target} is a pipe or a device. Save it to a file for --data.path.")
                visit(target, target, named=True)
            else:
                for match in sorted(_expand_glob(target, skipped), key=sort_key):
                    visit(match, target, named=bool(target.name.strip("*.")))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check --data.path.") from None
    found = _once_each(sources) if is_several else list(sources)
    return found, {entry: reason for entry, reason in skipped.items() if entry not in sources}


def skipped_type(file: Path) -> str:
    """The reason that `find_paths` gives for a file that is no source: its suffix."""
    return file.suffix.lower() or "without a suffix"


def _never_data(entry: Path) -> str | None:
    if entry.name == "__MACOSX":
        return "hidden"
    if entry.name.startswith("~$"):
        return "Office lock"
    return _own_output(entry) if entry.is_dir() else None


def _own_output(folder: Path) -> str | None:
    """What tokenloom has written must not become its own training data."""
    if is_run(folder):
        return "run folder"
    if LAUNCH.fullmatch(f"{folder.name}/"):
        return "mirror of a run"
    return "token store" if is_store(folder) else None


def _once_each(sources: dict[Path, Path]) -> list[Path]:
    """Leave out the sources that an earlier target has led to under another name, such as through a link."""
    first_targets: dict[Path, Path] = {}
    return [
        source for source, target in sources.items() if first_targets.setdefault(source.resolve(), target) == target
    ]


def _expand_glob(pattern: Path, skipped: dict[Path, str]) -> Iterable[Path]:
    """Yield the matches of a glob, apart from those inside what tokenloom has written."""
    # The part of the pattern that exists is taken literally, even if its name holds brackets.
    base = next(parent for parent in pattern.parents if parent.exists())
    matches = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    require(matches, f"{pattern} does not exist and matches no file. Check the spelling of --data.path.")
    for match in map(Path, matches):
        for parent in reversed(match.parents[:-1]):
            if reason := _own_output(base / parent):
                skipped[base / parent] = reason
                break
        else:
            yield base / match
