"""Turn --data.path into a list of files."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tokenloom.core.errors import InputError, require
from tokenloom.sources.text.documents import READERS, TEXT_SUFFIXES, format_suffix

logger = logging.getLogger(__name__)

SUFFIXES = (*TEXT_SUFFIXES, *READERS)


def find_files(path: str) -> list[Path]:
    """The readable files that a file name, a folder (searched recursively) or a glob stands for, sorted.

    A file that is named directly, or by a glob such as `*.py`, may have any suffix.
    """
    require(path, "--data.path is empty. Give a file, a folder or a glob.")
    target = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on a name like "~$a.txt")
    skipped: dict[Path, str] = {}
    try:
        if target.is_file():
            return [target]
        if target.exists():
            require(target.is_dir(), f"{path} is a pipe or a device. Save it to a file for --data.path.")
            files = set(_walk(target, skipped, set()))
        else:
            files = set(_expand(target, skipped))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check --data.path.") from None
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(skipped.values()).most_common())
    require(
        files,
        f"{path} holds no readable file{f' (skipped: {kinds})' if kinds else ''}. "
        f"Point --data.path at files that end in {', '.join(SUFFIXES)}, gzipped or not.",
    )
    if skipped:
        logger.info("Skipped %d item(s) in %s: %s.", len(skipped), path, kinds)
    return sorted(files)


def _expand(pattern: Path, skipped: dict[Path, str]) -> Iterator[Path]:
    # The part that exists is taken literally, even if its name holds brackets.
    base = next(parent for parent in pattern.parents if parent.exists())
    matches = sorted(glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True))  # noqa: PTH207
    require(matches, f"--data.path {pattern} does not exist and matches no file. Check its spelling.")
    any_suffix = bool(pattern.name.strip("*."))
    seen: set[Path] = set()
    for match in map(Path, matches):
        if runs := [base / part for part in match.parents[:-1] if is_run(base / part)]:
            skipped[runs[-1]] = "run folder"
        else:
            yield from _visit(base / match, skipped, seen, any_suffix)


def _walk(folder: Path, skipped: dict[Path, str], seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() not in seen:  # links can form a cycle
        seen.add(folder.resolve())
        for entry in sorted(folder.iterdir()):
            yield from _visit(entry, skipped, seen)


def _visit(entry: Path, skipped: dict[Path, str], seen: set[Path], any_suffix: bool = False) -> Iterator[Path]:
    if entry.name.startswith("."):
        skipped[entry] = "hidden"
    elif entry.name.startswith("~$"):
        skipped[entry] = "Office lock"
    elif is_run(entry):
        skipped[entry] = "run folder"
    elif entry.is_dir():
        yield from _walk(entry, skipped, seen)
    elif not any_suffix and format_suffix(entry) not in SUFFIXES:
        skipped[entry] = entry.suffix.lower() or "without a suffix"
    else:
        require(entry.is_file(), f"{entry} is a broken link or not a file. Restore it or remove it.")
        yield entry


def is_run(folder: Path) -> bool:
    """A run kept inside the data folder must not become its own training data."""
    return (folder / "run.json").exists() and any((folder / n).exists() for n in (".lock", "config.toml"))
