"""Read episodes from files of named arrays: HDF5 (robomimic, LIBERO, ALOHA), zarr (Diffusion Policy), npy and npz."""

import json
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import import_extra, require
from tokenloom.sources.io.fields import walk_fields
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.split_names import SplitName
from tokenloom.sources.io.streams import UNCHECKED_BYTES, check_decompressed_size
from tokenloom.sources.robot.keys import ACTIONS, match_layout, natural_key
from tokenloom.sources.robot.recording import SUCCESS_KEYS, Recording, Recordings, Series, leaf_name
from tokenloom.sources.robot.time_axis import libero_late_keys

UNNAMED_KEY = "array"  # The key of an array that is stored without a name.
_PICKLED = "holds pickled objects. Save plain numbers instead."
_MASKS: dict[str, SplitName] = {"train": "train", "valid": "validation"}
_ROLE_IN_NAME = re.compile(r"(?<![a-z])(actions?|states?|obs|observations?)(?![a-z])")


def read_hdf5(path: Path, notes: Notes) -> Recordings:
    """Yield an episode for each numbered group, such as `data/demo_0`. A file without such groups is flat."""
    h5py = import_extra("h5py", "robot", f"Reading {path}")

    def datasets(group: Any) -> dict[str, Any]:
        keys: list[str] = []
        group.visit(keys.append)
        return {key: group[key] for key in keys if isinstance(group[key], h5py.Dataset)}

    with h5py.File(path, "r") as file:
        root = file["data"] if isinstance(file.get("data"), h5py.Group) else file
        metadata = _read_attributes(file.attrs) | _read_attributes(root.attrs)
        groups = [root[key] for key in sorted(root, key=natural_key) if key[-1].isdigit()]
        groups = [group for group in groups if isinstance(group, h5py.Group)]
        if not groups or "action" in root or "actions" in root:
            yield from _split_episodes(str(path), datasets(file), metadata, notes)
            return
        masks = datasets(file["mask"]) if isinstance(file.get("mask"), h5py.Group) else {}
        members = _read_masks(str(path), masks, notes)
        consumed = {root.name, "/mask", *(group.name for group in groups)}
        for item in dict.fromkeys(f"{parent.name.rstrip('/')}/{key}" for parent in (file, root) for key in parent):
            if item not in consumed:
                notes.unused_key(item[1:], "HDF5 file")
        for group in groups:
            attributes = metadata | _read_attributes(group.attrs)
            recording = _to_recording(f"{path}, {group.name[1:]}", datasets(group), attributes)
            split = _masked_split(group.name.rpartition("/")[2], members, notes)
            yield replace(recording, split=split, late_keys=libero_late_keys(recording))


def _read_masks(name: str, masks: dict[str, Any], notes: Notes) -> dict[SplitName, set[str]]:
    """The episodes in robomimic's `mask/train` and `mask/valid`. Its other masks are subsets, such as "better"."""
    members: dict[SplitName, set[str]] = {}
    for key, mask in masks.items():
        if key in _MASKS:
            members[_MASKS[key]] = set(np.ravel(_load_checked(name, mask, ...)).astype("S").astype(str))
    if others := [f"mask/{key}" for key in masks if key not in _MASKS]:
        notes.warn(f"file(s) have masks that are not applied: {', '.join(others)}.")
    return members


def _masked_split(episode: str, members: dict[SplitName, set[str]], notes: Notes) -> SplitName | None:
    splits = [split for split in _MASKS.values() if episode in members.get(split, ())]
    if len(splits) > 1:
        notes.warn("episode(s) are in both mask/train and mask/valid, and count as training data.")
    if not splits and len(members) > 1:
        notes.warn("episode(s) are in neither mask/train nor mask/valid, and count as test data.")
        return "test"
    return splits[0] if splits else None


def read_zarr(path: Path, notes: Notes) -> Recordings:
    """Yield the episodes of a zarr folder or a `.zarr.zip` file."""
    zarr = import_extra("zarr", "robot", f"Reading {path}")
    store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
    root = zarr.open(store, mode="r")
    with closing(store):
        members = [(UNNAMED_KEY, root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
        arrays = {key: member for key, member in members if isinstance(member, zarr.Array)}
        yield from _split_episodes(str(path), dict(sorted(arrays.items())), _read_attributes(root.attrs), notes)


def read_npy(path: Path, notes: Notes) -> Recordings:
    """Yield the episodes of one `.npy` file, or of a folder with files such as `actions.npy` and `states.npy`."""
    # The key comes from the file name, so that demo_0_states.npy is not taken for one more episode of actions.
    role = _ROLE_IN_NAME.search(path.stem.lower())
    key = role[0] if role else UNNAMED_KEY
    files = {file.stem: file for file in sorted(path.glob("[!.]*.npy"))} if path.is_dir() else {key: path}
    for file in files.values():
        with file.open("rb") as stream:
            require(not _read_npy_header(stream)[1].hasobject, f"{file} {_PICKLED}")
    arrays = {key: np.load(file, mmap_mode="r") for key, file in files.items()}
    yield from _split_episodes(str(path), arrays, {}, notes)


def read_npz(path: Path, notes: Notes) -> Recordings:
    """Yield the episodes of an `.npz` archive. An array is decompressed only if it is read, and never unpickled."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        yield from _split_episodes(str(path), {name[:-4]: _NpzArray(archive, name) for name in names}, {}, notes)


class _NpzArray:
    """A lazily loaded array in an `.npz` archive, with the same interface as an HDF5 or zarr array."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name, self.load = archive, name, cache(self._load)
        with archive.open(name) as stream:
            self.shape, self.dtype = _read_npy_header(stream)

    def __getitem__(self, index: Any) -> Any:
        return self.load()[index]

    def nbytes_stored(self) -> int:
        return min(self.archive.getinfo(self.name).compress_size, Path(str(self.archive.filename)).stat().st_size)

    def _load(self) -> Any:
        require(not self.dtype.hasobject, f"{self.archive.filename}: {self.name} {_PICKLED}")
        with self.archive.open(self.name) as stream:
            return np.lib.format.read_array(stream)


def _read_npy_header(stream: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and the dtype from the header of an `.npy` file."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype


def _split_episodes(name: str, arrays: dict[str, Any], metadata: dict[str, Any], notes: Notes) -> Recordings:
    """Split flat arrays into episodes: at `episode_ends`, or along the first axis of (B, T, D), or not at all."""
    arrays = {key.removeprefix("data/").removeprefix("meta/"): array for key, array in arrays.items()}
    ends = arrays.pop("episode_ends", None)
    whole = _to_recording(name, arrays, metadata)
    action_keys = match_layout(whole, ACTIONS)
    shape: tuple[int, ...] = max((arrays[key].shape for key in action_keys or whole.series), key=len, default=())
    parts: Sequence[Any]
    if ends is not None:
        bounds = [0, *map(int, _load_checked(name, ends, ...))]
        size, parts = bounds[-1], [slice(*pair) for pair in pairwise(bounds)]
        require(
            len(shape) != 2 or shape[0] == size or shape[1] != size,
            f"{name}: the actions are stored as (columns, frames), {shape}. Save them as (frames, columns).",
        )
        require(
            bounds == sorted(bounds) and any(array.shape[:1] == (size,) for array in arrays.values()),
            f"{name}: episode_ends must rise to the number of frames, but ends at {size}. Export it again.",
        )
    elif len(shape) == 3 and (action_keys or len(whole.series) == 1):
        size, parts = shape[0], range(shape[0])
    else:
        yield whole
        return
    divided = {key: array for key, array in arrays.items() if array.shape[:1] == (size,)}
    outcomes = {}
    for key, series in whole.series.items():
        if key not in divided and leaf_name(key) in SUCCESS_KEYS and series.shape[0] == len(parts):
            outcomes[key] = series.read()
        elif key not in divided:
            notes.unused_key(key, "file")
    for number, part in enumerate(parts):
        own = {**whole.metadata, **{key: flags[number] for key, flags in outcomes.items()}}
        yield _to_recording(f"{name}, episode {number}", divided, own, part)


def _to_recording(name: str, arrays: dict[str, Any], metadata: dict[str, Any], part: Any = ...) -> Recording:
    """Build a recording from `array[part]` of every array. Scalars become metadata."""
    series, metadata = {}, dict(metadata)
    for key, array in arrays.items():
        shape = np.broadcast_to(0, array.shape or ())[part].shape  # This finds the shape and loads nothing.
        if shape:
            series[key] = Series(shape, partial(_load_series, name, array, part), array.dtype.kind in "biuf")
        elif not (isinstance(array, _NpzArray) and array.dtype.hasobject):
            metadata[key] = _load_checked(name, array, part)
    return Recording(name, series, metadata)


def _load_series(name: str, array: Any, part: Any) -> Any:
    require(array.dtype.kind not in "cV", f"{name}: {array.dtype} is not a real number. Save the array as floats.")
    return _load_checked(name, array, part)


def _load_checked(name: str, array: Any, part: Any) -> Any:
    """Load `array[part]`. A header can declare any shape, and zarr's any codec, so both are checked first."""
    codecs = repr([getattr(array, kind, ()) for kind in ("filters", "compressors")])
    require("pickle" not in codecs.lower(), f"{name} {_PICKLED}")
    # An npz array is decompressed whole, and a chunked array at least one chunk at a time.
    shape = np.broadcast_to(0, array.shape or ())[... if isinstance(array, _NpzArray) else part].shape
    count = max(math.prod(shape), math.prod(getattr(array, "chunks", None) or ()))
    if (size := count * max(8, array.dtype.itemsize)) > UNCHECKED_BYTES and not isinstance(array, np.ndarray):
        stored = array.id.get_storage_size() if hasattr(array, "id") else array.nbytes_stored()  # HDF5 has an id.
        check_decompressed_size(name, size, stored)
    return array[part]


def _read_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten attributes to dotted names. robomimic and LIBERO keep the frame rate and task in JSON strings."""
    metadata = dict(attributes)
    for key, value in metadata.items():
        if isinstance(value, str | bytes):
            with suppress(ValueError):
                metadata[key] = json.loads(value)
    return dict(walk_fields(metadata))
