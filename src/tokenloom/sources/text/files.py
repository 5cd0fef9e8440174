"""Turn --data.path into the text and chat files to train on, and those to validate on."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenloom.core.errors import require
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import PLAIN_TEXT_SUFFIXES, RECORD_READERS, TOKEN_SUFFIX, format_suffix
from tokenloom.sources.io.split_names import common_folder, named_split, splits_by_name
from tokenloom.sources.io.walk import Paths, find_paths, name_paths

SUFFIXES = (*PLAIN_TEXT_SUFFIXES, *RECORD_READERS)

_NEVER_DATA = ("hidden", "Office lock", "run folder", "token store")
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|notes)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_ARROW_BOOKKEEPING = re.compile(r"state\.json|cache-\w+\.arrow")  # `datasets` leaves these beside a saved set.
_TOKENIZER = re.compile(r"(tokenizer(_config)?|special_tokens_map|vocab|meta)\.json|merges\.txt")
_SWITCH = "--data.split-files false trains on them."


@dataclass(frozen=True)
class SourceFiles:
    found: list[Path]
    """Every readable file under the path, those that are left out included."""
    train: list[Path]
    validation: list[Path]


def find_files(path: Paths, notes: Notes) -> list[Path]:
    """Return the readable files of file names, folders (searched recursively) and globs, sorted.

    A file that is named directly, or by a glob such as `*.py`, may have any suffix.
    """
    files, skipped = find_paths(path, _is_text_file)
    tokens = [file for file, reason in skipped.items() if reason == TOKEN_SUFFIX]
    if tokens and without_descriptions([*files, *tokens]) == tokens:
        files += tokens
    elif tokens:
        pattern = common_folder(tokens) / ("*" if len({file.parent for file in tokens}) == 1 else "**/*")
        advice = f"If they hold token ids, --data.path '{pattern}{TOKEN_SUFFIX}' reads them instead."
        notes.warn(f"{TOKEN_SUFFIX} file(s) are skipped beside the text. {advice}", len(tokens))
    skipped = {entry: reason for entry, reason in skipped.items() if reason != TOKEN_SUFFIX}
    reasons = ", ".join(dict.fromkeys(skipped.values()))
    require(
        files,
        f"{name_paths(path)} holds no readable file{f' (skipped: {reasons})' if reasons else ''}. "
        f"Point --data.path at files that end in {', '.join(SUFFIXES)}, gzipped or not. "
        "A glob that spells a part of their names, such as '*.rst' or 'GPL*', reads files of any type as text.",
    )
    for reason in skipped.values():
        if reason in _NEVER_DATA:
            notes.remark(f"item(s) are skipped: {reason}.")
        else:
            notes.warn(f"file(s) are skipped for their type: {reason!r}. A glob such as '**/*.rst' reads any as text.")
    return sorted(files)


def select_files(path: Paths, validation_path: Paths | None, by_name: bool, chats: bool, notes: Notes) -> SourceFiles:
    """Divide the files between the splits. With `by_name`, names such as val.jsonl and test/ tell their split."""
    found = find_files(path, notes)
    splits = splits_by_name(without_descriptions(found), _holds_records, path) if by_name else {}
    # In a folder of texts a README is one more text, but in a published data set it describes the others.
    is_data_set = chats or splits or any(format_suffix(file) in (".arrow", TOKEN_SUFFIX) for file in found)
    files = without_descriptions(found) if is_data_set else found
    notes.remark("file(s) describe the data set, such as a README, and are skipped.", len(found) - len(files))

    validation = [file for file in files if splits.get(file) == "validation"]
    if validation_path:
        validation = without_descriptions(find_files(validation_path, notes))
    held_out = {file.resolve() for file in validation}
    files = [file for file in files if file.resolve() not in held_out]
    train = [file for file in files if splits.get(file, "train") == "train"]
    require(train, f"Every file of {name_paths(path)} is in the validation data, so nothing is left to train on.")

    def note(some: list[Path], text: str, count: Callable[[str, int], None]) -> None:
        if some:
            count(f"file(s), such as {os.path.relpath(some[0], common_folder(found))!r}, {text}", len(some))

    left_out = [file for file in files if splits.get(file, "train") != "train"]
    note(left_out, f"are named as held-out data, and are left out. `tokenloom eval` scores one. {_SWITCH}", notes.warn)
    note([] if validation_path else validation, f"are the validation split, by their names. {_SWITCH}", notes.remark)
    doubtful = [file for file in train if len(train) > 1 and named_split([file.name]) in ("validation", "test")]
    note(doubtful, "have names like those of held-out data, but are read with the other files.", notes.warn)
    return SourceFiles(found, train, validation)


def without_descriptions(files: Sequence[Path]) -> list[Path]:
    """Leave out the files that describe a data set, unless there are no others."""
    arrow_folders = {file.parent for file in files if format_suffix(file) == ".arrow"}
    has_tokens = any(format_suffix(file) == TOKEN_SUFFIX for file in files)
    kept = [
        file
        for file in files
        if not _DESCRIPTION.fullmatch(file.name)
        and not (file.parent in arrow_folders and _ARROW_BOOKKEEPING.fullmatch(file.name))
        and not (has_tokens and _TOKENIZER.fullmatch(file.name))
    ]
    return kept or list(files)


def _holds_records(file: Path) -> bool:
    return format_suffix(file) in (*RECORD_READERS, TOKEN_SUFFIX)


def _is_text_file(entry: Path, named: bool) -> bool:
    if not named and format_suffix(entry) not in SUFFIXES:
        return False
    is_file = entry.is_file()
    require(is_file or entry.is_dir(), f"{entry} is a broken link or not a file. Restore it or remove it.")
    return is_file
