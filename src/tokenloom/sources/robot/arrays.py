"""Read episodes from files of named arrays: HDF5 (robomimic, LIBERO, ALOHA), zarr (Diffusion Policy), npy and npz."""

import json
import math
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, import_extra, require
from tokenloom.sources.io.fields import walk_fields
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.split_names import SplitName
from tokenloom.sources.io.streams import UNCHECKED_BYTES, blame_file, check_decompressed_size
from tokenloom.sources.io.walk import name_paths
from tokenloom.sources.robot.cameras.array_frames import (
    PICKLED,
    ArrayFrames,
    StoredArray,
    has_pickle_codec,
    read_npy_header,
    stored_bytes,
    zarr_store,
)
from tokenloom.sources.robot.cameras.pixels import is_encoded
from tokenloom.sources.robot.keys import ACTIONS, is_camera, match_layout, natural_key
from tokenloom.sources.robot.recording import SUCCESS_KEYS, Recording, Recordings, Series, leaf_name
from tokenloom.sources.robot.time_axis import libero_late_keys

UNNAMED_KEY = "array"  # The key of an array that is stored without a name.
_SMALLEST_IMAGE_BYTES = 64
_MASKS: dict[str, SplitName] = {"train": "train", "valid": "validation"}
_ROLE_IN_NAME = re.compile(r"(?<![a-z])(actions?|states?|obs|observations?)(?![a-z])")

Locate = Callable[[Any], StoredArray]  # It tells where an open array is stored, so that it can be opened again.


def read_hdf5(path: Path, notes: Notes) -> Recordings:
    """Yield an episode for each numbered group, such as `data/demo_0`. A file without such groups is flat."""
    h5py = import_extra("h5py", "robot", f"Reading {path}")

    def datasets(group: Any) -> dict[str, Any]:
        keys: list[str] = []
        links: list[str] = []
        group.visit(keys.append)  # This gives each object under one name, and follows no soft or external link.
        group.visit_links(links.append)
        if skipped := sorted(set(links) - set(keys)):
            names = name_paths(list(map(repr, skipped)))
            notes.warn(f"key(s) are HDF5 links, which are not followed: {names}. Save copies instead.", len(skipped))
        return {key: group[key] for key in keys if isinstance(group[key], h5py.Dataset)}

    def locate(dataset: Any) -> StoredArray:
        return StoredArray("hdf5", Path(dataset.file.filename).absolute(), dataset.name[1:])

    with h5py.File(path, "r") as file:
        root = file["data"] if isinstance(file.get("data"), h5py.Group) else file
        metadata = _read_attributes(file.attrs) | _read_attributes(root.attrs)
        groups = [root[key] for key in sorted(root, key=natural_key) if key[-1].isdigit()]
        groups = [group for group in groups if isinstance(group, h5py.Group)]
        if not groups or "action" in root or "actions" in root:
            yield from _split_episodes(str(path), datasets(file), locate, metadata, notes)
            return
        masks = datasets(file["mask"]) if isinstance(file.get("mask"), h5py.Group) else {}
        members = _read_masks(str(path), masks, notes)
        consumed = {root.name, "/mask", *(group.name for group in groups)}
        for item in dict.fromkeys(f"{parent.name.rstrip('/')}/{key}" for parent in (file, root) for key in parent):
            if item not in consumed:
                notes.unused_key(item[1:], "HDF5 file")
        for group in groups:
            attributes = metadata | _read_attributes(group.attrs)
            name, arrays = f"{path}, {group.name[1:]}", datasets(group)
            recording = _CameraFinder(name, arrays, locate).add_to(_slice_arrays(name, arrays, attributes, ...))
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
    store = zarr_store(zarr, path)
    root = zarr.open(store, mode="r")

    def locate(array: Any) -> StoredArray:
        return StoredArray("zarr", path.absolute(), array.path)

    with closing(store):
        members = [(UNNAMED_KEY, root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
        arrays = {key: member for key, member in members if isinstance(member, zarr.Array)}
        yield from _split_episodes(str(path), dict(sorted(arrays.items())), locate, _read_attributes(root.attrs), notes)


def read_npy(path: Path, notes: Notes) -> Recordings:
    """Yield the episodes of one `.npy` file, or of a folder with files such as `actions.npy` and `states.npy`."""
    # The key comes from the file name, so that demo_0_states.npy is not taken for one more episode of actions.
    role = _ROLE_IN_NAME.search(path.stem.lower())
    key = role[0] if role else UNNAMED_KEY
    files = {file.stem: file for file in sorted(path.glob("[!.]*.npy"))} if path.is_dir() else {key: path}
    for file in files.values():
        with file.open("rb") as stream:
            require(not read_npy_header(stream)[2].hasobject, f"{file} {PICKLED}")
    arrays = {key: np.load(file, mmap_mode="r") for key, file in files.items()}
    yield from _split_episodes(str(path), arrays, lambda array: StoredArray("npy", Path(array.filename), ""), {}, notes)


def read_npz(path: Path, notes: Notes) -> Recordings:
    """Yield the episodes of an `.npz` archive. An array is decompressed only if it is read, and never unpickled."""

    def locate(array: _NpzArray) -> StoredArray:
        return StoredArray("npz", path.absolute(), array.name)

    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = {name[:-4]: _NpzArray(archive, name) for name in names}
        yield from _split_episodes(str(path), arrays, locate, {}, notes)


class _NpzArray:
    """A lazily loaded array in an `.npz` archive, with the same interface as an HDF5 or zarr array."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name, self.load = archive, name, cache(self._load)
        with archive.open(name) as stream:
            self.shape, _, self.dtype = read_npy_header(stream)

    def __getitem__(self, index: Any) -> Any:
        return self.load()[index]

    def first_bytes(self) -> bytes:
        with self.archive.open(self.name) as stream:
            read_npy_header(stream)
            return stream.read(8)

    def nbytes_stored(self) -> int:
        return min(self.archive.getinfo(self.name).compress_size, Path(str(self.archive.filename)).stat().st_size)

    def _load(self) -> Any:
        require(not self.dtype.hasobject, f"{self.archive.filename}: {self.name} {PICKLED}")
        with self.archive.open(self.name) as stream:
            return np.lib.format.read_array(stream)


def _split_episodes(
    name: str, arrays: dict[str, Any], locate: Locate, metadata: dict[str, Any], notes: Notes
) -> Recordings:
    """Split flat arrays into episodes: at `episode_ends`, or along the first axis of (B, T, D), or not at all."""
    arrays = {key.removeprefix("data/").removeprefix("meta/"): array for key, array in arrays.items()}
    ends = arrays.pop("episode_ends", None)
    cameras = _CameraFinder(name, arrays, locate)
    whole = cameras.add_to(_slice_arrays(name, arrays, metadata, ...))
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
        recording = _slice_arrays(f"{name}, episode {number}", divided, own, part)
        outer, start = ((), part.start) if isinstance(part, slice) else ((part,), 0)
        yield cameras.add_to(recording, outer, start)


class _CameraFinder:
    """Finds the cameras among arrays. It looks into each array once, however many episodes share it."""

    def __init__(self, name: str, arrays: dict[str, Any], locate: Locate) -> None:
        self._locate = cache(lambda key: locate(arrays[key]))
        self._is_encoded = cache(lambda key: _holds_encoded_images(name, arrays[key]))

    def add_to(self, recording: Recording, outer: tuple[int, ...] = (), start: int = 0) -> Recording:
        """Return the recording with its cameras. `outer` and `start` place it in the arrays, as in `ArrayFrames`."""
        frames = {
            key: ArrayFrames(self._locate(key), outer, start, series.shape[0])
            for key, series in recording.series.items()
            if is_camera(key, series) or self._is_encoded(key)
        }
        return replace(recording, frames=frames)


def _holds_encoded_images(name: str, array: Any) -> bool:
    """Whether an array begins with a JPEG or PNG file, in a padded row of bytes or in a cell of any length."""
    is_padded = array.dtype == np.uint8 and len(array.shape) in (2, 3) and array.shape[-1] > _SMALLEST_IMAGE_BYTES
    is_cell = array.dtype.kind == "O" or (array.dtype.kind in "SV" and array.dtype.itemsize > _SMALLEST_IMAGE_BYTES)
    if not (is_padded or is_cell) or not all(array.shape):
        return False
    with suppress(InputError), blame_file(name):  # A damaged array matters only if it is chosen.
        if isinstance(array, _NpzArray):
            return is_encoded(array.first_bytes())
        first = _load_checked(name, array, (slice(1),) * (len(array.shape) - is_padded))
        cell = first if is_padded else first.flat[0]
        return is_encoded(cell.tobytes() if isinstance(cell, np.ndarray | np.void) else cell)
    return False


def _slice_arrays(name: str, arrays: dict[str, Any], metadata: dict[str, Any], part: Any) -> Recording:
    """Build a recording from `array[part]` of every array. Scalars become metadata."""
    series, metadata = {}, dict(metadata)
    for key, array in arrays.items():
        shape = np.broadcast_to(0, array.shape or ())[part].shape  # This finds the shape and loads nothing.
        if shape:
            series[key] = Series(shape, partial(_load_series, name, array, part), array.dtype.kind in "biuf")
        elif isinstance(array, _NpzArray) and array.dtype.hasobject:
            metadata[key] = None  # It is never unpickled, but its key is reported.
        else:
            metadata[key] = _load_checked(name, array, part)
    return Recording(name, series, metadata)


def _load_series(name: str, array: Any, part: Any) -> Any:
    require(array.dtype.kind not in "cV", f"{name}: {array.dtype} is not a real number. Save the array as floats.")
    return _load_checked(name, array, part)


def _load_checked(name: str, array: Any, part: Any) -> Any:
    """Load `array[part]`. A header can declare any shape, and zarr's any codec, so both are checked first."""
    require(not has_pickle_codec(array), f"{name} {PICKLED}")
    # An npz array is decompressed whole, and a chunked array at least one chunk at a time.
    shape = np.broadcast_to(0, array.shape or ())[... if isinstance(array, _NpzArray) else part].shape
    count = max(math.prod(shape), math.prod(getattr(array, "chunks", None) or ()))
    if (size := count * max(8, array.dtype.itemsize)) > UNCHECKED_BYTES and not isinstance(array, np.ndarray):
        check_decompressed_size(name, size, stored_bytes(array))
    return array[part]


def _read_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten attributes to dotted names. robomimic and LIBERO keep the frame rate and task in JSON strings."""
    metadata = dict(attributes)
    for key, value in metadata.items():
        if isinstance(value, str | bytes):
            with suppress(ValueError):
                metadata[key] = json.loads(value)
    return dict(walk_fields(metadata))
