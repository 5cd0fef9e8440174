"""Turn --data.path into the text and chat files to train on, and those to validate on."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.core.errors import require
from tokenloom.sources.io.file_choice import ALL, FileChoice
from tokenloom.sources.io.hub_names import hub_name
from tokenloom.sources.io.hub_sets import fetch_splits
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.patterns import excluded_files, without_excluded
from tokenloom.sources.io.readers import PLAIN_TEXT_SUFFIXES, RECORD_READERS, TOKEN_SUFFIX, format_suffix
from tokenloom.sources.io.split_names import TRAIN_ON_ALL, SplitName, common_folder, named_split, splits_by_name
from tokenloom.sources.io.walk import Paths, as_paths, find_paths, name_paths, skipped_type
from tokenloom.sources.text.source_trees import included, is_mostly_text, note_skipped, readable_in_tree
from tokenloom.storage.run_folder import is_store

SUFFIXES = (*PLAIN_TEXT_SUFFIXES, *RECORD_READERS)

_USUAL = FileChoice()
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|notes)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_ARROW_BOOKKEEPING = re.compile(r"state\.json|cache-\w+\.arrow")  # `datasets` leaves these beside a saved set.
_TOKENIZER = re.compile(r"(tokenizer(_config)?|special_tokens_map|vocab|meta)\.json|merges\.txt")


@dataclass(frozen=True)
class SourceFiles:
    found: list[Path]
    """Every readable file under the path, those that are left out included."""
    train: list[Path]
    validation: list[Path]


class _Found(NamedTuple):
    files: list[Path]
    is_code: bool


def find_files(path: Paths, notes: Notes, choice: FileChoice = _USUAL) -> list[Path]:
    """Return the readable files of file names, folders (searched recursively) and globs, sorted.

    A file that is named directly, or by a glob such as `*.py`, may have any suffix. The files of Hub data sets follow.
    """
    return [*_search(path, notes, choice).files, *_from_hub(path, False, notes, choice)]


def select_files(
    path: Paths, validation_path: Paths | None, by_name: bool, chats: bool, notes: Notes, choice: FileChoice = _USUAL
) -> SourceFiles:
    """Divide the files between the splits. With `by_name`, names such as val.jsonl and test/ tell their split."""
    found, is_code = _search(path, notes, choice)
    splits = splits_by_name(without_descriptions(found), _holds_records, path) if by_name and found else {}
    if is_code and len(splits) < len(without_descriptions(found)):
        splits = {}  # A repository's test/ and eval.py are code like any other.
    # In a folder of texts a README is one more text, but in a published data set it describes the others.
    is_data_set = chats or splits or any(format_suffix(file) in (".arrow", TOKEN_SUFFIX) for file in found)
    files = without_descriptions(found) if is_data_set else found
    notes.remark("file(s) describe the data set, such as a README, and are skipped.", len(found) - len(files))
    from_hub = _from_hub(path, by_name and not validation_path, notes, choice)
    found, files, splits = [*found, *from_hub], [*files, *from_hub], splits | from_hub

    validation = [file for file in files if splits.get(file) == "validation"]
    for each in as_paths(validation_path):
        require(
            not is_store(Path(each)),
            f"{each} is a token store, and data.validation_path takes files. `tokenloom eval` scores a store.",
        )
    if validation_path:
        validation = without_descriptions(find_files(validation_path, notes, choice))
    held_out = {file.resolve() for file in validation}
    files = [file for file in files if file.resolve() not in held_out]
    train = [file for file in files if splits.get(file, "train") == "train"]
    require(train, f"Every file of {name_paths(path)} is in the validation data, so nothing is left to train on.")

    def note(some: list[Path], text: str, count: Callable[[str, int], None]) -> None:
        if some:
            count(f"file(s), such as {os.path.relpath(some[0], common_folder(found))!r}, {text}", len(some))

    left_out = [file for file in files if splits.get(file, "train") != "train"]
    advice = f"`tokenloom eval` scores one. {TRAIN_ON_ALL}"
    note(left_out, f"are named as held-out data, and are left out. {advice}", notes.warn)
    if not validation_path:
        note(validation, f"are the validation split, by their names. {TRAIN_ON_ALL}", notes.remark)
    undecided = [file for file in train if file not in from_hub and (not is_code or _holds_records(file))]
    doubtful = [file for file in undecided if len(train) > 1 and named_split([file.name]) in ("validation", "test")]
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


def _from_hub(path: Paths, with_validation: bool, notes: Notes, choice: FileChoice) -> dict[Path, SplitName]:
    """The files of the Hub data sets among the paths, each with its split."""
    splits: dict[Path, SplitName] = {}
    for name in filter(None, map(hub_name, sorted(as_paths(path)))):
        train, validation = fetch_splits(name, with_validation, choice.exclude, notes)
        splits |= {file: "validation" for file in validation if file not in splits}
        splits |= dict.fromkeys(train, "train")
    return {file: splits[file] for file in sorted(splits)}


def _search(paths: Paths, notes: Notes, choice: FileChoice) -> _Found:
    """The files to read under the local ones among the paths."""
    path = [each for each in as_paths(paths) if not hub_name(each)]
    if as_paths(paths) and not path:
        return _Found([], is_code=False)
    named: set[Path] = set()

    def is_file(entry: Path, is_named: bool) -> bool:
        if is_named:
            named.add(entry)
        return not entry.is_dir()

    every, never_data = find_paths(path, is_file)
    for entry, reason in never_data.items():
        if reason == "token store" and entry in {Path(each).absolute() for each in as_paths(path)}:
            notes.warn("token store(s) are skipped among several paths. Give each as a source of data.mix.")
        else:
            notes.remark(f"item(s) are skipped: {reason}.")
    usual = {file for file in every if file in named or format_suffix(file) in SUFFIXES}
    if not choice.include and len(usual) < len(every) and _is_only_code(every, usual, path, choice):
        choice = replace(choice, include=(ALL,))
    every = without_excluded(every, path, choice.exclude, notes, is_code=bool(choice.include))

    wanted = usual | included(every, path, choice.include, notes)
    files = [file for file in every if file in wanted]
    skipped = [file for file in every if file not in wanted]
    if choice.include:
        files = [*named.intersection(files), *readable_in_tree([f for f in files if f not in named], choice, notes)]
    elif tokens := [file for file in skipped if format_suffix(file) == TOKEN_SUFFIX]:
        files = _with_tokens(files, tokens, notes)
        skipped = [file for file in skipped if format_suffix(file) != TOKEN_SUFFIX]
    for file in files:
        require(file.is_file(), f"{file} is a broken link or not a file. Restore it or remove it.")
    reasons = ", ".join(dict.fromkeys([*never_data.values(), *map(skipped_type, every)]))
    require(
        files,
        f"{name_paths(path)} holds no readable file{f' (skipped: {reasons})' if reasons else ''}. "
        f"Point --data.path at files that end in {', '.join(SUFFIXES)}, compressed or not. "
        f"--data.include {ALL} reads text files of any type, but no table without a text column.",
    )
    if skipped:
        note_skipped(skipped, files, choice, notes)
    return _Found(sorted(files), is_code=bool(choice.include))


def _is_only_code(every: Sequence[Path], usual: set[Path], path: Paths, choice: FileChoice) -> bool:
    """Whether the files are text, and none has a usual type. They are then read without being asked for."""
    excluded = excluded_files(every, path, choice.exclude)
    own = [file for file in every if file not in excluded]
    has_data = any(file in usual or format_suffix(file) == TOKEN_SUFFIX for file in own)
    return not has_data and is_mostly_text(own, choice.encoding)


def _with_tokens(files: list[Path], tokens: list[Path], notes: Notes) -> list[Path]:
    """Add the token files of a folder, unless it has other data."""
    if without_descriptions([*files, *tokens]) == tokens:
        return [*files, *tokens]
    pattern = common_folder(tokens) / ("*" if len({file.parent for file in tokens}) == 1 else "**/*")
    advice = f"If they hold token ids, --data.path '{pattern}{TOKEN_SUFFIX}' reads them instead."
    notes.warn(f"{TOKEN_SUFFIX} file(s) are skipped beside the text. {advice}", len(tokens))
    return files
