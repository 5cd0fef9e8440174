"""Block checksums, which let a large file be checked as it is read, and not whole at every launch.

A file's index holds a CRC-32 for each block, as little-endian uint32. Each starts from a salt that the store's record
decides, so a file and its index that were both replaced by those of another store do not pass.
"""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import DamagedError

INDEX = "index"
SUSPECT = "suspect"
"""A read that finds damage leaves this file in the store, so that the next launch checks all of it."""
REPAIR = (
    "That part was not trained on. To repair it, repeat the `tokenloom data prepare` or `tokenloom train` command that "
    "wrote the store."
)

_BLOCK_BYTES = 4096  # One page, so that checking an example reads no more from the disk than the example does.
_READ_BYTES = 256 * _BLOCK_BYTES


@contextlib.contextmanager
def advising_repair() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{str(error).removesuffix(f' {REPAIR}')} {REPAIR}") from None


def write_index(folder: Path, name: str, salt: str) -> None:
    path = _index_file(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("rb") as file, path.open("wb") as index:
        while data := file.read(_READ_BYTES):
            index.write(_checksums(memoryview(data), _seed(salt, name)))


class Blocks:
    """Checks parts of the file `name` of a store, whose mapped bytes are `data`, against its index."""

    def __init__(self, folder: Path, name: str, salt: str, data: NDArray[Any]) -> None:
        self._folder, self._name, self._seed = folder, name, _seed(salt, name)
        self._data = data.reshape(-1).view("u1").data
        self._index = mapped(_index_file(folder, name), "<u4", 1)
        if len(self._index) != ceil_div(len(self._data), _BLOCK_BYTES):
            self._refuse("its size does not fit its index")

    def check(self, start: int, stop: int) -> None:
        """Raise `DamagedError` unless the bytes from `start` to `stop` are as they were written."""
        first, last = start // _BLOCK_BYTES, ceil_div(stop, _BLOCK_BYTES)
        found = _checksums(self._data[first * _BLOCK_BYTES : last * _BLOCK_BYTES], self._seed)
        if found != self._index[first:last].tobytes():
            self._refuse(f"bytes {start:,} to {stop:,} do not match their checksum")

    def _refuse(self, problem: str) -> NoReturn:
        with contextlib.suppress(OSError):  # A shared store may be read-only.
            (self._folder / INDEX / SUSPECT).touch()
        raise DamagedError(f"{self._folder / self._name} is damaged or was replaced: {problem}. {REPAIR}")


@dataclass(frozen=True)
class Checked:
    """A memory-mapped array whose rows are checked as they are read. A store that is older has no `blocks`."""

    path: Path
    unchecked: NDArray[Any]
    blocks: Blocks | None
    limit: int | None = None
    """For tokens, the size of the vocabulary."""

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        values = self.unchecked[rows]
        if self.blocks and start < stop:
            row_bytes = self.unchecked.nbytes // len(self)
            self.blocks.check(start * row_bytes, stop * row_bytes)
        if self.limit and values.max(initial=0) >= self.limit:
            raise DamagedError(f"{self.path} is damaged: it has an id outside the vocabulary of {self.limit:,}.")
        return values

    def check_all(self) -> None:
        for start in range(0, len(self), _READ_BYTES):
            self[start : start + _READ_BYTES]


def mapped(path: Path, dtype: str, width: int) -> NDArray[Any]:
    """A file as a memory-mapped array of rows."""
    size = path.stat().st_size if path.is_file() else -1
    if size < 0 or width < 1 or size % (width * np.dtype(dtype).itemsize):
        raise DamagedError(f"{path} is damaged: it is missing, or does not hold whole rows.")
    return np.asarray(np.memmap(path, dtype, "r") if size else np.empty(0, dtype)).reshape(-1, width)


def _index_file(folder: Path, name: str) -> Path:
    return folder / INDEX / f"{Path(name).name}.crc32"


def _seed(salt: str, name: str) -> int:
    return zlib.crc32(f"{salt}/{name}".encode())


def _checksums(data: memoryview, seed: int) -> bytes:
    sums = [zlib.crc32(data[start : start + _BLOCK_BYTES], seed) for start in range(0, len(data), _BLOCK_BYTES)]
    return np.array(sums, "<u4").tobytes()
