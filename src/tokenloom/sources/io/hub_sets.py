"""Turn the name of a Hub data set into files in the Hub's cache. Only the files that will be read are downloaded."""

from collections.abc import Sequence
from pathlib import Path

from tokenloom.core.errors import require
from tokenloom.sources.io import hub_layout
from tokenloom.sources.io.hub_names import HubName, hub_name
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.patterns import without_excluded
from tokenloom.sources.io.readers import suffix_in_name
from tokenloom.storage.hub import DataSetListing, fetch_data_files, list_data_set

_CARD = "README.md"
_LEROBOT_MARKER = "meta/info.json"
_BY_HAND = "`hf download --repo-type dataset` fetches its files, which --data.path can then name."


def pinned(path: str, name: HubName) -> str:
    """`path`, with the commit that it means now."""
    return path if name.commit else f"{path}@{_listing(name).commit}"


def fetch_splits(
    name: HubName, with_validation: bool, exclude: Sequence[str], notes: Notes
) -> tuple[list[Path], list[Path]]:
    """The files of the split that is named, and those of the validation split that goes with it."""
    listing, repository = _listing(name), name.repository
    subsets = hub_layout.read_subsets(fetch_data_files(listing, [_CARD])[0], name) if _CARD in listing.sizes else []
    script = f"{repository.partition('/')[2]}.py"
    has_script = script in listing.sizes and not subsets
    if has_script:
        require(
            not name.subset and hub_layout.split_files(hub_layout.Subset(), list(listing.sizes)),
            f"{repository} is built by the script {script}, and tokenloom runs no code from the Hub. "
            "Use a copy of it in Parquet, or save it to files with the script.",
        )
        notes.warn(f"loading script is not run: {script}. The files of {repository} are read as they are.")
    subset = hub_layout.choose_subset(subsets, name)
    splits = hub_layout.split_files(subset, list(listing.sizes))
    require(splits, f"{repository} has no files that end in {', '.join(hub_layout.DATA_SUFFIXES)}. {_BY_HAND}")
    training = hub_layout.choose_split(splits, name)
    validation = hub_layout.validation_split(splits, training) if with_validation else None
    if others := [split for split in splits if split not in (training, validation)]:
        notes.remark(f"other split(s) of {repository} are not used: {', '.join(others)}.", len(others))
    if not subset.data_files:
        in_splits = {file for own in splits.values() for file in own}
        if strays := [file for file in hub_layout.visible_files(subset, list(listing.sizes)) if file not in in_splits]:
            notes.warn(
                f"file(s) of {repository}, such as {strays[0]!r}, are in no split, and are not used.", len(strays)
            )

    def fetch(split: str) -> list[Path]:
        files = [file for file in splits[split] if suffix_in_name(Path(file)) in hub_layout.DATA_SUFFIXES]
        require(files, f"The split {split!r} of {repository} has no file of a type that tokenloom reads. {_BY_HAND}")
        notes.warn(f"file(s) of {repository} are skipped for their type.", len(splits[split]) - len(files))
        kept = without_excluded(list(map(Path, files)), repository, exclude, notes)
        return fetch_data_files(listing, [file.as_posix() for file in kept])

    return fetch(training), fetch(validation) if validation else []


def is_lerobot(name: HubName) -> bool:
    return _LEROBOT_MARKER in _listing(name).sizes


def with_local_folders(paths: Sequence[str], videos: bool) -> list[str]:
    """Replace each name by a folder with the whole data set, as robot data is laid out in ways that no card tells."""
    return [str(_fetch_folder(name, videos)) if (name := hub_name(path)) else path for path in paths]


def _fetch_folder(name: HubName, videos: bool) -> Path:
    require(not (name.subset or name.split), f"Give the robot data {name.repository} without a subset or a split.")
    listing = _listing(name)
    unwanted = (".",) if videos else (".", "videos/")
    files = [file for file in listing.sizes if not file.startswith(unwanted)]
    require(files, f"{name.repository} is empty.")
    return fetch_data_files(listing, files)[0].parents[files[0].count("/")]


def _listing(name: HubName) -> DataSetListing:
    return list_data_set(name.repository, name.commit or name.revision or "main")
