"""Stores of named arrays: HDF5 (robomimic, LIBERO, ALOHA), zarr (Diffusion Policy), npy and npz."""

import json
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import import_extra, require
from tokenloom.sources.io.decoding import FREE_BYTES, check_unpacking
from tokenloom.sources.robot.keys import ACTIONS, natural, usual
from tokenloom.sources.robot.recording import Recording, Series
from tokenloom.sources.text.columns import fields

BARE = "array"  # the key of an array that is stored without one
_ROLE = re.compile(r"(?<![a-z])(actions?|states?|obs|observations?)(?![a-z])")


def read_hdf5(path: Path) -> Iterator[Recording]:
    """An episode for each group (under `data`, if there is one), or else the whole file as one."""
    h5py = import_extra("h5py", "robot", f"Reading {path}")

    def datasets(group: Any) -> dict[str, Any]:
        keys: list[str] = []
        group.visit(keys.append)
        return {key: group[key] for key in keys if isinstance(group[key], h5py.Dataset)}

    with h5py.File(path, "r") as file:
        root = file["data"] if isinstance(file.get("data"), h5py.Group) else file
        facts = _facts(file.attrs) | _facts(root.attrs)
        groups = [root[key] for key in sorted(root, key=natural) if key[-1].isdigit()]
        groups = [group for group in groups if isinstance(group, h5py.Group)]
        if not groups or "action" in root or "actions" in root:
            yield from _split(str(path), datasets(file), facts)
            return
        for group in groups:
            yield _recording(f"{path}, {group.name[1:]}", datasets(group), facts | _facts(group.attrs))


def read_zarr(path: Path) -> Iterator[Recording]:
    """The episodes of a zarr folder or of a zipped one."""
    zarr = import_extra("zarr", "robot", f"Reading {path}")
    store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
    root = zarr.open(store, mode="r")
    with closing(store):
        members = [(BARE, root)] if isinstance(root, zarr.Array) else root.members(max_depth=None)
        arrays = {key: member for key, member in members if isinstance(member, zarr.Array)}
        yield from _split(str(path), dict(sorted(arrays.items())), _facts(root.attrs))


def read_npy(path: Path) -> Iterator[Recording]:
    """One array, or a folder of arrays such as `actions.npy` and `states.npy`."""
    role = _ROLE.search(path.stem.lower())  # or demo_0_states.npy would pass for one more episode
    key = role[0] if role else BARE
    files = {file.stem: file for file in sorted(path.glob("[!.]*.npy"))} if path.is_dir() else {key: path}
    for file in files.values():
        with file.open("rb") as stream:
            require(not _header(stream)[1].hasobject, f"{file} holds pickled objects. Save plain numbers instead.")
    yield from _split(str(path), {key: np.load(file, mmap_mode="r") for key, file in files.items()}, {})


def read_npz(path: Path) -> Iterator[Recording]:
    """The episodes of an archive. Arrays are unpacked only if they are read, and never unpickled."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        yield from _split(str(path), {name[:-4]: _Packed(archive, name) for name in names}, {})


class _Packed:
    """An array in an npz archive, with the shape and the indexing of an HDF5 or zarr one."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name, self.load = archive, name, cache(self._load)
        with archive.open(name) as stream:
            self.shape, self.dtype = _header(stream)

    def __getitem__(self, index: Any) -> Any:
        return self.load()[index]

    def nbytes_stored(self) -> int:
        return min(self.archive.getinfo(self.name).compress_size, Path(str(self.archive.filename)).stat().st_size)

    def _load(self) -> Any:
        problem = "holds pickled objects. Save plain numbers instead."
        require(not self.dtype.hasobject, f"{self.archive.filename}: {self.name} {problem}")
        with self.archive.open(self.name) as stream:
            return np.lib.format.read_array(stream)


def _header(stream: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype


def _split(name: str, arrays: dict[str, Any], facts: dict[str, Any]) -> Iterator[Recording]:
    """Episodes that lie end to end up to `episode_ends`, are stacked as (B, T, D), or are just one."""
    arrays = {key.removeprefix("data/").removeprefix("meta/"): array for key, array in arrays.items()}
    ends = arrays.pop("episode_ends", None)
    whole = _recording(name, arrays, facts)
    shape: tuple[int, ...] = max(
        (arrays[key].shape for key in usual(whole, ACTIONS) or whole.series), key=len, default=()
    )
    parts: Sequence[Any]
    if ends is not None:
        bounds = [0, *map(int, _load(name, ends, ...))]
        size, parts = bounds[-1], [slice(*pair) for pair in pairwise(bounds)]
        require(
            bounds == sorted(bounds) and any(array.shape[:1] == (size,) for array in arrays.values()),
            f"{name}: episode_ends must rise to the number of frames, but ends at {size}. Export it again.",
        )
    elif len(shape) == 3 and (usual(whole, ACTIONS) or len(whole.series) == 1):
        size, parts = shape[0], range(shape[0])
    else:
        yield whole
        return
    arrays = {key: array for key, array in arrays.items() if array.shape[:1] == (size,)}
    for number, part in enumerate(parts):
        yield _recording(f"{name}, episode {number}", arrays, dict(whole.facts), part)


def _recording(name: str, arrays: dict[str, Any], facts: dict[str, Any], part: Any = ...) -> Recording:
    """The `part` of every array along its first axis. Single values become facts."""
    series, facts = {}, dict(facts)
    for key, array in arrays.items():
        shape = np.broadcast_to(0, array.shape or ())[part].shape
        if shape:
            series[key] = Series(shape, partial(_read, name, array, part), array.dtype.kind in "biuf")
        elif not (isinstance(array, _Packed) and array.dtype.hasobject):
            facts[key] = _load(name, array, part)
    return Recording(name, series, facts)


def _read(name: str, array: Any, part: Any) -> Any:
    require(array.dtype.kind not in "cV", f"{name}: {array.dtype} is not a real number. Save the array as floats.")
    return _load(name, array, part)


def _load(name: str, array: Any, part: Any) -> Any:
    """A header can declare any shape, and a zarr one any codec. Both are checked before anything is unpacked."""
    codecs = repr([getattr(array, kind, ()) for kind in ("filters", "compressors")])
    require("pickle" not in codecs.lower(), f"{name} holds pickled objects. Save plain numbers instead.")
    shape = np.broadcast_to(0, array.shape or ())[... if isinstance(array, _Packed) else part].shape
    count = max(math.prod(shape), math.prod(getattr(array, "chunks", None) or ()))
    if (size := count * max(8, array.dtype.itemsize)) > FREE_BYTES and not isinstance(array, np.ndarray):
        check_unpacking(name, size, array.id.get_storage_size() if hasattr(array, "id") else array.nbytes_stored())
    return array[part]


def _facts(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes by dotted name. robomimic and LIBERO keep the rate and the task in JSON strings."""
    facts = dict(attributes)
    for key, value in facts.items():
        if isinstance(value, str | bytes):
            with suppress(ValueError):
                facts[key] = json.loads(value)
    return dict(fields(facts))
