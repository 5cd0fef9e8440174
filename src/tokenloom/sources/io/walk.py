"""The one folder walk, for text and robot data: it turns a file, a folder or a glob into the paths to read."""

import glob
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require
from tokenloom.storage.run_folder import is_run


def find_paths(
    path: str | os.PathLike[str], is_source: Callable[[Path, bool], bool], sort_key: Callable[[Path], Any] = str
) -> tuple[list[Path], dict[Path, str]]:
    """Search `path` depth first. Return the sources that it holds, and what was skipped with the reason for each.

    `is_source(entry, named)` says whether a file or folder is data. Other folders are searched in turn. `named` is
    true if the user spelled out the entry's name, or a part of it as in `*.py`.
    """
    require(os.fspath(path), "--data.path is empty. Give a file, a folder or a glob.")
    target = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on a name like "~$a.txt")
    sources: list[Path] = []
    skipped: dict[Path, str] = {}
    visited: set[Path] = set()

    def visit(entries: Iterable[Path], named: bool) -> None:
        for entry in sorted(entries, key=sort_key):
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                skipped[entry] = "hidden"
            elif entry.name.startswith("~$"):
                skipped[entry] = "Office lock"
            elif (is_folder := entry.is_dir()) and is_run(entry):  # A run must not become its own training data.
                skipped[entry] = "run folder"
            elif is_source(entry, named):
                sources.append(entry)
            elif not is_folder:
                skipped[entry] = entry.suffix.lower() or "without a suffix"
            elif entry.resolve() not in visited:  # Symbolic links can form a cycle.
                visited.add(entry.resolve())
                visit(entry.iterdir(), named=False)

    try:
        if not target.exists():
            visit(_expand_glob(target, skipped), named=bool(target.name.strip("*.")))
        elif not (target.is_file() or target.is_dir()):
            raise InputError(f"{path} is a pipe or a device. Save it to a file for --data.path.")
        elif is_source(target, True):
            sources.append(target)
        elif target.is_dir():
            visited.add(target.resolve())
            visit(target.iterdir(), named=False)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check --data.path.") from None
    return list(dict.fromkeys(sources)), skipped  # A glob with ** matches a folder and also what is in it.


def _expand_glob(pattern: Path, skipped: dict[Path, str]) -> Iterable[Path]:
    """Yield the matches of a glob, apart from those inside a run folder."""
    # The part of the pattern that exists is taken literally, even if its name holds brackets.
    base = next(parent for parent in pattern.parents if parent.exists())
    matches = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    require(matches, f"{pattern} does not exist and matches no file. Check the spelling of --data.path.")
    for match in map(Path, matches):
        if runs := [base / parent for parent in match.parents[:-1] if is_run(base / parent)]:
            skipped[runs[-1]] = "run folder"
        else:
            yield base / match
