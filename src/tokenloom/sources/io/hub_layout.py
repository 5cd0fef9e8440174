"""Which files of a Hub data set make up a subset and its splits: by its card, or else by the Hub's usual layouts."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import translate
from pathlib import Path, PurePosixPath

import msgspec

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.hub_names import HubName
from tokenloom.sources.io.readers import PLAIN_TEXT_SUFFIXES, RECORD_READERS, TOKEN_SUFFIX, suffix_in_name

Splits = dict[str, list[str]]

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
DATA_SUFFIXES = (*RECORD_READERS, *PLAIN_TEXT_SUFFIXES, TOKEN_SUFFIX)

_NOT_DATA = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD = re.compile(r"data/(?P<split>[^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]+")
_SEPARATOR = re.compile(r"[-._ 0-9/]+")
_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^\]]+\])")
_LISTED_CHOICES = 30


class _SplitFiles(msgspec.Struct):
    split: str | int
    path: str | list[str]


class Subset(msgspec.Struct):
    """One entry under `configs` in a data set's card."""

    config_name: str | int | float = "default"
    data_files: str | list[str | _SplitFiles] | dict[str, str | list[str]] | None = None
    data_dir: str = ""
    default: bool = False


def read_subsets(card: Path, name: HubName) -> list[Subset]:
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        return msgspec.convert((metadata_load(card) or {}).get("configs") or [], list[Subset])
    except (ValueError, YAMLError, msgspec.ValidationError) as error:
        problem = f"The card of {name.repository} is not valid ({' '.join(str(error).split())[:200]})"
        raise InputError(
            f"{problem}. Fetch its files with `hf download --repo-type dataset`, and name those."
        ) from None


def choose_subset(subsets: Sequence[Subset], name: HubName) -> Subset:
    by_name = {str(subset.config_name): subset for subset in subsets or [Subset()]}
    defaults = [key for key, subset in by_name.items() if len(by_name) == 1 or key == "default" or subset.default]
    chosen = name.subset or next(iter(defaults), None)
    if chosen not in by_name:
        problem = f"has no subset {chosen!r}" if chosen else "has several subsets"
        example = name.spelled(next(iter(by_name)), name.split)
        raise InputError(f"{name.repository} {problem}. Name one of {_listed(list(by_name))}, as in {example}.")
    return by_name[chosen]


def choose_split(splits: Splits, name: HubName) -> str:
    chosen = name.split or (next(iter(splits)) if len(splits) == 1 else "train")
    example = name.spelled(name.subset, next(iter(splits)))
    require(
        chosen in splits,
        f"{name.repository} has no split {chosen!r}. Name one of {_listed(list(splits))}, as in {example}.",
    )
    return chosen


def validation_split(splits: Splits, training: str) -> str | None:
    """The split that goes with a training split, as validation does with train, and val_sft with train_sft."""
    names = (training.replace("train", word) for word in _SPLIT_WORDS["validation"])
    return next((name for name in names if name != training and name in splits), None)


def split_files(subset: Subset, files: Sequence[str]) -> Splits:
    """The files of each split of a subset, in the order of their names."""
    folder = _folder(subset)
    inside = [file.removeprefix(folder) for file in visible_files(subset, files)]
    splits = _as_declared(subset, inside) if subset.data_files else _by_layout(inside)
    return {split: [folder + file for file in own] for split, own in splits.items()}


def visible_files(subset: Subset, files: Sequence[str]) -> list[str]:
    """The files in a subset's folder, without the hidden ones and those that describe the data."""
    folder = _folder(subset)
    return sorted(file for file in files if file.startswith(folder) and _is_visible(file))


def _folder(subset: Subset) -> str:
    return f"{PurePosixPath(subset.data_dir)}/".removeprefix("./")


def _as_declared(subset: Subset, files: Sequence[str]) -> Splits:
    declared = subset.data_files or []
    if isinstance(declared, dict):
        declared = [_SplitFiles(split, path) for split, path in declared.items()]
    patterns: Splits = {}
    for entry in [declared] if isinstance(declared, str) else declared:
        split, path = ("train", entry) if isinstance(entry, str) else (str(entry.split), entry.path)
        patterns.setdefault(split, []).extend([path] if isinstance(path, str) else path)
    expressions = {split: re.compile("|".join(map(_glob_expression, own))) for split, own in patterns.items()}
    return {split: list(filter(expression.fullmatch, files)) for split, expression in expressions.items()}


def _by_layout(files: Sequence[str]) -> Splits:
    """The first rule that finds a split wins: shards in data/, names of folders, names of files, or all as train."""
    suffixes = {file: suffix for file in files if (suffix := suffix_in_name(Path(file))) in DATA_SUFFIXES}
    shards: Splits = {}
    for match in filter(None, map(_SHARD.fullmatch, suffixes)):
        shards.setdefault(match["split"], []).append(match.string)
    if shards:
        return shards
    # A data set has one format. Records are likelier to be it than a licence or a list in plain text is.
    counts = Counter(suffixes.values())
    main = max(counts, key=lambda suffix: (counts[suffix], suffix not in PLAIN_TEXT_SUFFIXES, suffix), default=None)
    data = [file for file, suffix in suffixes.items() if suffix == main]
    for part in (0, 2):  # The folders, and then the name.
        words = {file: set(_SEPARATOR.split(file.rpartition("/")[part])) for file in data}
        splits = {split: [file for file in data if words[file] & set(own)] for split, own in _SPLIT_WORDS.items()}
        if any(splits.values()):
            return {split: own for split, own in splits.items() if own}
    return {"train": data} if data else {}


def _is_visible(file: str) -> bool:
    *folders, name = file.split("/")
    return not (name in _NOT_DATA or name.startswith(".") or any(each.startswith((".", "__")) for each in folders))


def _glob_expression(pattern: str) -> str:
    """Unlike in `fnmatch`, a single star stops at a slash."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = _WILDCARD.split(pattern.removeprefix("./"))
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [wildcards.get(part) or translate(part)[:-2] for part in parts[1::2]]  # That ends in \Z.
    return "".join(parts)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _LISTED_CHOICES
    return ", ".join(names[:_LISTED_CHOICES]) + (f" and {more:,} more" if more > 0 else "")
