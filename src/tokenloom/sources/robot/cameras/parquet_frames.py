"""Read frames from a Parquet column: encoded images, paths of image files, or nested lists of pixels."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.streams import BLOCK_BYTES, blame_file
from tokenloom.sources.robot.cameras.footage import (
    Indices,
    NoFootage,
    NotPictures,
    Picture,
    Pictures,
    StoredFrames,
    pair_by_number,
)
from tokenloom.sources.robot.cameras.named_files import read_named, stamp_named
from tokenloom.sources.robot.cameras.pixels import decode_image, float_scale, raw_size, raw_to_rgb
from tokenloom.sources.robot.cameras.temporary_copies import map_copy

_BATCH_ROWS = 8
_SKIPPED_ROWS = 128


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
                    yield from self._read_copy(group, wanted)

    def _stream(self, file: Any, group: int, rows: list[int]) -> Iterator[Any]:
        batches = self.batches(file, group)
        batch, start = next(batches), 0
        for row in rows:
            while row >= start + len(batch):
                start += len(batch)
                batch = next(batches)
            yield batch.slice(row - start, 1)

    def _read_copy(self, group: int, rows: list[int]) -> Iterator[Any]:
        import pyarrow.ipc

        copy = pyarrow.ipc.open_file(pyarrow.py_buffer(map_copy(self.path, _copy_row_group, self, group)))
        return (copy.get_batch(row).column(0) for row in rows)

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


def _copy_row_group(column: ParquetColumn, group: int, copy: IO[bytes]) -> None:
    """Write a row group's column as an Arrow file with a batch for each row, so that any row can be read directly."""
    import pyarrow.ipc

    with column.open() as file:
        tables = (pyarrow.table({"cells": cells}) for cells in column.batches(file, group))
        first = next(tables)
        with pyarrow.ipc.new_file(copy, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table, max_chunksize=1)


@dataclass(frozen=True)
class ParquetFrames(StoredFrames):
    """The frames of one episode: a cell in each of `rows`, or the list in its only row."""

    column: ParquetColumn
    rows: Indices
    count: int

    def stamp(self) -> str:
        return f"{self.column.stamp} {hashlib.sha256(self.rows.tobytes()).hexdigest()}"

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
