"""Tell the split of a file from its name or its folder, such as val.jsonl or test/, for text and robot data."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from tokenloom.sources.io.readers import format_suffix
from tokenloom.sources.io.walk import Paths, absolute_path, as_paths

SplitName = Literal["train", "validation", "test"]

TRAIN_ON_ALL = "--data.split-files false trains on them."

_SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def splits_by_name(files: Sequence[Path], holds_records: Callable[[Path], bool], paths: Paths) -> dict[Path, SplitName]:
    """The split of each file of `paths` whose name or folder tells it. It is empty if none would be trained on."""
    root = common_folder(files)
    folders = {file: file.relative_to(root).parent.parts for file in files}
    splits = {file: named_split([*folders[file], file.name]) for file in files}
    if not all(splits.values()):  # A word such as that of dev-tools/ or link-training.txt may then be chance.
        records = {file for file in files if holds_records(file)}
        on_the_way = _folders_on_the_way(paths)
        for file in files:
            below_root = reversed(file.parents[: len(folders[file])])
            names = [folder.name for folder in below_root if folder not in on_the_way]
            names += [file.name.partition(".")[0]] if format_suffix(file) == ".txt" else []
            splits[file] = named_split(names, whole=True) or (named_split([file.name]) if file in records else None)
        # Among documents, a lone test.txt or testing/ is likelier to be about testing.
        if "train" not in splits.values() and not {"validation", "test"} <= set(splits.values()):
            splits = {file: splits[file] for file in records}
    has_training_file = any(splits.get(file) in (None, "train") for file in files)
    return {file: split for file, split in splits.items() if split and has_training_file}


def _folders_on_the_way(paths: Paths) -> set[Path]:
    """The folders that only lead to one of several paths, as /home/dev does to /home/dev/books."""
    targets = [absolute_path(path) for path in as_paths(paths)]
    own = {target.parent if target.is_file() else target for target in targets}
    return {parent for folder in own for parent in folder.parents} - own if targets[1:] else set()


def named_split(names: Sequence[str], whole: bool = False) -> SplitName | None:
    """The split that the first telling name gives. If `whole`, its word must be all of the name but for numbers."""
    for name in names:
        words = set(re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())) - {"of"}
        splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if len(splits) == 1 and (len(words) == 1 or not whole):
            return splits.pop()
    return None


def common_folder(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath(list({file.parent for file in files})))
