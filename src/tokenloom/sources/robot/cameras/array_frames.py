"""Read frames from an array in HDF5, zarr, npy or npz: raw pixels, or an encoded image in each row."""

import math
import shutil
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from tokenloom.core.errors import import_extra, require
from tokenloom.sources.io.streams import blame_file, check_decompressed_size
from tokenloom.sources.robot.cameras.footage import (
    Indices,
    NoFootage,
    NotPictures,
    Pictures,
    StoredFrames,
    pair_by_number,
    stamp_files,
)
from tokenloom.sources.robot.cameras.pixels import decode_image, float_scale, raw_size, raw_to_rgb
from tokenloom.sources.robot.cameras.temporary_copies import map_copy

PICKLED = "holds pickled objects. Save plain numbers instead."

_BLOCK_BYTES = 1 << 23
_MAX_BLOCK_BYTES = 1 << 28
# NumPy parses a header with `ast`, which is not thread-safe in some Python releases (CPython issue 106905).
_PARSING_HEADER = threading.Lock()


@dataclass(frozen=True)
class StoredArray:
    """An array of frames in a file. Its episodes share this object, so that its properties are computed once."""

    kind: str  # One of "hdf5", "zarr", "npy" and "npz".
    path: Path
    key: str

    def __str__(self) -> str:
        return f"{self.path}, {self.key}" if self.key else str(self.path)

    @cached_property
    def stamp(self) -> str:
        files = sorted((self.path / self.key).rglob("*")) if self.path.is_dir() else [self.path]
        return f"{self.key} {stamp_files(file for file in files if not file.is_dir())}"

    @cached_property
    def scale(self) -> int:
        """The factor that brings floats to 0..255. Frames from all over the array are looked at first."""
        with self.open() as array:
            leading = array.shape[:-3]
            count = math.prod(leading)
            numbers = chain(range(0, count, max(1, count // 4)), range(count))
            return float_scale(self, (array[tuple(map(int, np.unravel_index(number, leading)))] for number in numbers))

    @contextmanager
    def open(self, random_access: bool = False) -> Iterator[Any]:
        """Yield the array, which loads what it is indexed with. For `random_access`, an npz array is unpacked."""
        if not self.path.exists():
            raise NoFootage(f"{self.path} is absent. Put it back, or read the episodes again.")
        with blame_file(self), ExitStack() as stack:
            if self.kind == "hdf5":
                h5py = import_extra("h5py", "robot", f"Reading {self.path}")
                yield stack.enter_context(h5py.File(self.path, "r"))[self.key]
            elif self.kind == "zarr":
                zarr = import_extra("zarr", "robot", f"Reading {self.path}")
                store = stack.enter_context(closing(zarr_store(zarr, self.path)))
                array = zarr.open_array(store, path=self.key, mode="r")
                require(not has_pickle_codec(array), f"{self} {PICKLED}")
                yield array
            elif self.kind == "npz" and random_access:
                yield _NpyStream(self, stack.enter_context(map_copy(self.path, _unpack, self)))
            elif self.kind == "npz":
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                yield _NpyStream(self, stack.enter_context(archive.open(self.key)))
            else:
                with _PARSING_HEADER:
                    array = np.load(self.path, mmap_mode="r")
                yield array


def _unpack(array: StoredArray, copy: IO[bytes]) -> None:
    """Copy an array out of an `.npz` archive, which can be read only from its start."""
    with zipfile.ZipFile(array.path) as archive, archive.open(array.key) as stream:
        check_decompressed_size(array, archive.getinfo(array.key).file_size, array.path.stat().st_size)
        shutil.copyfileobj(stream, copy)


@dataclass(frozen=True)
class ArrayFrames(StoredFrames):
    """The frames of one episode: `array[(*outer, start + n)]` for each `n` below `count`."""

    array: StoredArray
    outer: tuple[int, ...]  # The index of the episode, if the array has an axis of episodes.
    start: int
    count: int

    def stamp(self) -> str:
        return f"{self.array.stamp} {self.outer} {self.start} {self.count}"

    def size(self) -> tuple[int, int]:
        with self.array.open() as array:
            if not self._is_encoded(array):
                return self._layout(array)[0]
        return super().size()

    def pair(self, rows: int) -> tuple[Indices, None]:
        return pair_by_number(self.array, self.count, rows)

    def read(self, indices: Indices) -> Pictures:
        with self.array.open(random_access=any((*self.outer, self.start))) as array:
            is_encoded = self._is_encoded(array)
            scale = 1 if is_encoded else self._layout(array)[1]
            step = self._block_rows(array)
            for _, group in groupby((self.start + indices).tolist(), lambda row: row // step):
                rows = list(group)
                block = array[(*self.outer, slice(rows[0], rows[-1] + 1))]
                for row in rows:
                    name, cell = f"{self.array}, frame {row}", block[row - rows[0]]
                    yield _decode_cell(name, cell) if is_encoded else raw_to_rgb(name, cell, scale)

    def _layout(self, array: Any) -> tuple[tuple[int, int], int]:
        """Return the size of raw frames, and the factor that brings their values to 0..255."""
        size = raw_size(self.array, array.shape[len(self.outer) + 1 :], array.dtype)
        self._block_rows(array)  # It refuses absurd chunks, before any is read for the factor.
        return size, self.array.scale if array.dtype.kind == "f" else 1

    def _is_encoded(self, array: Any) -> bool:
        rank = len(array.shape) - len(self.outer)
        return bool(array.dtype.kind in "OSV" if rank == 1 else rank == 2 and array.dtype == np.uint8)

    def _block_rows(self, array: Any) -> int:
        """Return how many frames to read at a time. Blocks of whole chunks decompress each chunk only once."""
        axis = len(self.outer)
        chunks = getattr(array, "chunks", None) or (1,) * len(array.shape)
        if (chunk_bytes := math.prod(chunks) * array.dtype.itemsize) > _MAX_BLOCK_BYTES:
            check_decompressed_size(self.array, chunk_bytes, stored_bytes(array))
        # Cells of variable length declare no size, so they count as large JPEG files.
        row_bytes = 1 << 18 if array.dtype.hasobject else math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize
        require(0 < row_bytes <= 4 * _MAX_BLOCK_BYTES, f"{self.array} has frames of {row_bytes:,} bytes. Shrink them.")
        whole_chunks = chunks[axis] * max(1, _BLOCK_BYTES // (row_bytes * chunks[axis]))
        return int(min(whole_chunks, max(1, max(chunk_bytes, _MAX_BLOCK_BYTES) // row_bytes)))


def _decode_cell(name: str, cell: Any) -> Any:
    if isinstance(cell, str):
        raise NotPictures(f"{name} holds text, not a picture.")
    return decode_image(name, cell if isinstance(cell, bytes) else cell.tobytes())


class _NpyStream:
    """An array in an `.npz` archive. Unlike `numpy.load`, it holds only the rows that are asked for in memory."""

    def __init__(self, name: object, stream: Any) -> None:
        self.shape, is_fortran, self.dtype = read_npy_header(stream)
        require(not self.dtype.hasobject, f"{name} {PICKLED}")
        require(not is_fortran, f"{name} is in Fortran order. Save numpy.ascontiguousarray of it instead.")
        self._stream, self._origin = stream, stream.tell()

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        """Index by integers, of which the last may be a slice with both bounds."""
        *outer, last = index
        first, rows = (last.start, (last.stop - last.start,)) if isinstance(last, slice) else (last, ())
        shape = self.shape[len(index) :]
        row_bytes = math.prod(shape) * self.dtype.itemsize
        row = int(np.ravel_multi_index((*outer, first), self.shape[: len(index)]))
        self._stream.seek(self._origin + row * row_bytes)
        return np.frombuffer(self._stream.read(math.prod(rows) * row_bytes), self.dtype).reshape(*rows, *shape)


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape of an `.npy` file, whether it is in Fortran order, and its dtype."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    with _PARSING_HEADER:
        return read(stream)


def stored_bytes(array: Any) -> int:
    """The compressed size of an array. Only an HDF5 data set has an `id`."""
    return int(array.id.get_storage_size() if hasattr(array, "id") else array.nbytes_stored())


def zarr_store(zarr: Any, path: Path) -> Any:
    return zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path, mode="r")


def has_pickle_codec(array: Any) -> bool:
    """Whether reading a zarr array would unpickle it, which can run any code."""
    return "pickle" in repr([getattr(array, kind, ()) for kind in ("filters", "compressors")]).lower()
