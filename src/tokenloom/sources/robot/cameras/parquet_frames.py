"""Read frames from a Parquet column: encoded images, paths of image files, or nested lists of pixels."""

import hashlib
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.streams import BLOCK_BYTES, blame_file
from tokenloom.sources.robot.cameras.footage import (
    Indices,
    NoFootage,
    NotPictures,
    Picture,
    Pictures,
    pair_by_number,
    stamp_files,
)
from tokenloom.sources.robot.cameras.named_files import read_named, stamp_named
from tokenloom.sources.robot.cameras.pixels import decode_image, float_scale, raw_size, raw_to_rgb

_BATCH_ROWS = 8
_SKIPPED_ROWS = 128
_SPILL_LOCK = threading.Lock()


@dataclass(frozen=True)
class ParquetColumn:
    """A column of frames. Its episodes share this object, so that its properties are computed once."""

    path: Path
    key: str  # A dotted key may lead into a struct.
    has_episode_rows: bool = False  # Whether a row holds the list of an episode's frames, instead of one frame.

    def __str__(self) -> str:
        return f"{self.path}, {self.key}"

    @cached_property
    def stamp(self) -> str:
        """The stamp of the file, and of the image files that it names in place of their bytes."""
        names = []
        with suppress(InputError), self.open() as file:  # Reading the frames reports any problem.
            for group in range(file.num_row_groups):
                if self._may_name_files(file.metadata.row_group(group)):
                    cells = (cell for batch in self.batches(file, group) for cell in self._frames(batch))
                    names += [value for value in map(_stored_value, cells) if isinstance(value, str)]
        return f"{self.key} {stamp_named(self.path, names)}"

    @cached_property
    def scale(self) -> int:
        """The factor that brings floats to 0..255."""
        with self.open() as file:
            batches = (batch for group in range(file.num_row_groups) for batch in self.batches(file, group))
            return float_scale(self, (_stored_value(cell) for batch in batches for cell in self._frames(batch)))

    def cells(self, rows: Indices) -> Generator[Any, None, None]:
        """Yield the cell of each row, as an Arrow array of one item."""
        with self.open() as file:
            starts = np.cumsum([0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))])
            require(rows.max() < starts[-1], f"{self.path} has changed. Read the episodes again.")
            groups = np.searchsorted(starts, rows, side="right") - 1
            for group, pairs in groupby(zip(groups.tolist(), rows.tolist(), strict=True), lambda pair: pair[0]):
                wanted = [row - int(starts[group]) for _, row in pairs]
                # Parquet reads a row group only from its start. That is fine if few rows are skipped.
                if wanted == sorted(wanted) and wanted[-1] < 2 * len(wanted) + _SKIPPED_ROWS:
                    yield from self._stream(file, group, wanted)
                else:
                    with _SPILL_LOCK:
                        spill = _spill(self, stamp_files([self.path]), group)
                    yield from spill.cells(wanted)

    def _stream(self, file: Any, group: int, rows: list[int]) -> Iterator[Any]:
        batches = self.batches(file, group)
        batch, start = next(batches), 0
        for row in rows:
            while row >= start + len(batch):
                start += len(batch)
                batch = next(batches)
            yield batch.slice(row - start, 1)

    @contextmanager
    def open(self) -> Iterator[Any]:
        import pyarrow.parquet

        if not self.path.is_file():
            raise NoFootage(f"{self.path} is absent. Put it back, or read the episodes again.")
        options = {"buffer_size": BLOCK_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with blame_file(self), pyarrow.parquet.ParquetFile(self.path, **options) as file:
            yield file

    def batches(self, file: Any, group: int) -> Iterator[Any]:
        """Yield the cells of a row group, a few at a time."""
        import pyarrow

        rows = 1 if self.has_episode_rows else _BATCH_ROWS
        for batch in file.iter_batches(rows, [group], [self.key], use_threads=False):
            table = pyarrow.Table.from_batches([batch])
            while self.key not in table.column_names and pyarrow.types.is_struct(table.schema[0].type):
                table = table.flatten()
            yield table[self.key].chunk(0)

    def _frames(self, cells: Any) -> Iterator[Any]:
        frames = _storage(cells).flatten() if self.has_episode_rows else cells
        return (frames.slice(number, 1) for number in range(len(frames)))

    def _may_name_files(self, group: Any) -> bool:
        """Tell from the footer alone whether a row group has strings that no bytes stand beside."""
        leaves = [group.column(number) for number in range(group.num_columns)]
        leaves = [leaf for leaf in leaves if f"{leaf.path_in_schema}.".startswith(f"{self.key}.")]
        for leaf in leaves:
            if leaf.path_in_schema.endswith(".bytes") and leaf.statistics and leaf.statistics.null_count == 0:
                return False
        # Names are short, so a column of many bytes for each value holds the images themselves.
        return any(leaf.physical_type == "BYTE_ARRAY" for leaf in leaves) and all(
            leaf.total_uncompressed_size < 1024 * leaf.num_values for leaf in leaves
        )


class _Spill:
    """A row group's column in a temporary Arrow file, where each of its many episodes can be read directly."""

    def __init__(self, column: ParquetColumn, group: int) -> None:
        import pyarrow.ipc

        self._lock, self._starts = threading.Lock(), [0]
        temporary = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, temporary.close)
        with column.open() as file:
            writer = None
            for cells in column.batches(file, group):
                batch = pyarrow.record_batch({"cells": cells})
                writer = writer or pyarrow.ipc.new_file(temporary, batch.schema)
                writer.write_batch(batch)
                self._starts.append(self._starts[-1] + len(batch))
            assert writer is not None
            writer.close()
        self._reader = pyarrow.ipc.open_file(temporary)

    def cells(self, rows: list[int]) -> Iterator[Any]:
        for number, own in groupby(rows, lambda row: bisect_right(self._starts, row) - 1):
            with self._lock:
                batch = self._reader.get_batch(number).column(0)
            yield from (batch.slice(row - self._starts[number], 1) for row in own)


@lru_cache(maxsize=8)
def _spill(column: ParquetColumn, stamp: str, group: int) -> _Spill:
    return _Spill(column, group)


@dataclass(frozen=True)
class ParquetFrames:
    """The frames of one episode: a cell in each of `rows`, or the list in its only row."""

    column: ParquetColumn
    rows: Indices
    count: int

    def stamp(self) -> str:
        return f"{self.column.stamp} {hashlib.sha256(self.rows.tobytes()).hexdigest()}"

    def size(self) -> tuple[int, int]:
        (first,) = self.read(np.arange(1))
        return first.shape[0], first.shape[1]

    def pair(self, rows: int) -> tuple[Indices, None]:
        return pair_by_number(self.column, self.count, rows)

    def read(self, indices: Indices) -> Pictures:
        with blame_file(self.column):
            if self.column.has_episode_rows:
                (episode,) = self.column.cells(self.rows)
                frames = _storage(episode).flatten()
                yield from (self._decode(frames.slice(index, 1), self.rows[0]) for index in indices.tolist())
                return
            with closing(self.column.cells(self.rows[indices])) as cells:
                yield from map(self._decode, cells, self.rows[indices])

    def _decode(self, cell: Any, row: int) -> Picture:
        name, value = f"{self.column}, row {row + 1}", _stored_value(cell)
        require(value is not None, f"{name} holds no picture. Export the episode again.")
        if isinstance(value, bytes):
            return decode_image(name, value)
        if isinstance(value, str):
            return read_named(self.column.path, value)
        if not isinstance(value, np.ndarray):
            raise NotPictures(f"{name} holds {cell.type}, not a picture.")
        raw_size(name, value.shape, value.dtype)
        return raw_to_rgb(name, value, self.column.scale if value.dtype.kind == "f" else 1)


def _storage(cells: Any) -> Any:
    """Unwrap an extension type, such as Array3D of Hugging Face's `datasets`."""
    return getattr(cells, "storage", cells)


def _stored_value(cell: Any) -> Any:
    """Return the bytes, the path or the pixels in an Arrow array of one item."""
    cell, shape = _storage(cell), []
    if cell.null_count or not hasattr(cell, "value_lengths"):
        value = cell[0].as_py()
        return value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    while hasattr(cell, "value_lengths"):
        items = cell.flatten()
        shape.append(len(items) // max(1, len(cell)))
        cell = items
    return cell.to_numpy(zero_copy_only=False).reshape(shape)
