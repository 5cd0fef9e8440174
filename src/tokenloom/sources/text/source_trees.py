"""Folders of source code: which files --data.include takes, and the account of those that are skipped."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tokenloom.core.errors import InputError
from tokenloom.sources.io.fields import normalize_name
from tokenloom.sources.io.file_choice import ALL, FileChoice
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.patterns import matching
from tokenloom.sources.io.readers import RECORD_READERS, TOKEN_SUFFIX, format_suffix
from tokenloom.sources.io.streams import is_text
from tokenloom.sources.io.walk import Paths
from tokenloom.sources.text.columns import TEXT_COLUMNS

_NAMED_SUFFIXES = 4


def included(files: Sequence[Path], paths: Paths, include: Sequence[str], notes: Notes) -> set[Path]:
    """The files that --data.include names. A bare word such as `py` may be a suffix, or a name as `Makefile` is."""
    found: set[Path] = set()
    for pattern in include:
        spellings = [pattern, f".{pattern}"] if pattern.isalnum() else [pattern]
        own = files if pattern == ALL else matching(files, paths, spellings)
        notes.warn(f"pattern of data.include matches no file: {pattern!r}.", int(not own))
        found.update(own)
    return found


def readable_in_tree(files: Sequence[Path], choice: FileChoice, notes: Notes) -> list[Path]:
    """Leave out and count what would stop the run: binaries, and JSON or CSV files that are settings or fixtures."""
    tables = [file for file in files if format_suffix(file) in RECORD_READERS]
    others = [file for file in files if format_suffix(file) not in RECORD_READERS]
    binary = [file for file in others if not _is_code_or_prose(file, choice)]
    textless = [file for file in tables if not _has_text(file, choice)]
    for some, reason in [(binary, "binary, or not valid text"), (textless, "JSON or tables without a text column")]:
        if some:
            notes.warn(f"file(s), such as {some[0].name!r}, are {reason}, and are skipped.", len(some))
    skipped = {*binary, *textless}
    return [file for file in files if file not in skipped]


def is_mostly_text(files: Sequence[Path], encoding: str | None) -> bool:
    return 2 * sum(_size(file) for file in files if is_text(file, encoding)) > sum(map(_size, files))


def note_skipped(skipped: Sequence[Path], kept: Sequence[Path], choice: FileChoice, notes: Notes) -> None:
    """One warning, with the share of the bytes that is skipped, the main suffixes, and the flag that reads them."""
    sizes: Counter[str] = Counter()
    largest = {}
    for file in sorted(skipped, key=_size):
        kind = format_suffix(file) or file.name
        sizes[kind] += _size(file)
        largest[kind] = file
    total = max(1, sizes.total() + sum(map(_size, kept)))
    main = [kind for kind, _ in sizes.most_common(_NAMED_SUFFIXES)]
    shares = ", ".join(f"{kind!r} ({sizes[kind] / total:.0%})" for kind in main)
    if len(sizes) > len(main):
        shares += " and others"
    text = f"file(s), {sizes.total() / total:.0%} of the bytes, are skipped for their type: {shares}."
    if texts := [kind for kind in main if _is_code_or_prose(largest[kind], choice)]:
        text += f" --data.include {' '.join([*choice.include, *texts])} reads those that are text."
    notes.warn(f"{text} --data.include {ALL} reads every text file.", len(skipped))


def _is_code_or_prose(file: Path, choice: FileChoice) -> bool:
    return format_suffix(file) != TOKEN_SUFFIX and is_text(file, choice.encoding)


def _has_text(file: Path, choice: FileChoice) -> bool:
    """Whether the first record has a string under one of the usual names of a text, or the column that is named."""
    names = {normalize_name(choice.column.partition(".")[0])} if choice.column else TEXT_COLUMNS
    with suppress(InputError):
        for _, record in RECORD_READERS[format_suffix(file)](file, choice.encoding, names, Notes()):
            fields = record.items() if isinstance(record, dict) else ()
            return any(
                normalize_name(key) in names and (choice.column or isinstance(text, str)) for key, text in fields
            )
    return False


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else 0
