"""A scratch file of all documents as UTF-8, read in an order that depends on their text alone.

The spool lets the files be parsed once, however many passes follow, and it forgets their names, formats and
encodings. A document that comes tokenized is spooled as its uint32 ids. A span is a row [start, stop) of byte offsets.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import DamagedError
from tokenloom.core.seeds import permute
from tokenloom.data.splits import held_out_documents

Spans = NDArray[np.int64]

CHUNK_BYTES = 1 << 16
_ID_BYTES = 4
_REPORT_BYTES = 1 << 22
_BLOCK_SPANS = 1 << 16
_ENTRY = np.dtype([("stop", "<i8"), ("hash", ">u8")])
# Where a long document may be cut, best first. No pre-tokenizer in common use joins a word to the
# space after it, and few join a line break to the next line. The last is any character boundary.
_CUTS = [re.compile(rb".*%s" % cut, re.DOTALL) for cut in (rb"\S(?= \S)", rb"\S\n(?=\S)", rb".(?=[^\x80-\xbf])")]


class Chunk(NamedTuple):
    """A document, or a part of a long one."""

    data: bytes
    is_first: bool
    is_last: bool


class Spool(NamedTuple):
    """The documents of one split of one source."""

    data: Path
    table: Path
    """An entry for each document: where it ends, and its hash."""
    holds_ids: bool

    @property
    def size(self) -> int:
        return self.data.stat().st_size

    def append(self, documents: Iterable[Iterable[bytes]], report: Callable[[int], None]) -> None:
        """Write documents that come in pieces, and `report` the bytes now and then. Empty ones leave no trace."""
        with self.data.open("ab") as data, self.table.open("ab") as table:
            position = reported = data.tell()
            for pieces in documents:
                start, digest = position, hashlib.sha256()
                for piece in pieces:
                    digest.update(piece)
                    position += data.write(piece)
                    if position - reported > _REPORT_BYTES:
                        report(position - reported)
                        reported = position
                if position > start:
                    table.write(_table_entry(position, digest.digest()))

    def verify(self) -> None:
        """Check each document against its hash. This is for a spool that an interrupted writer left."""
        damaged = DamagedError(f"{self.data} is damaged: it does not match its checksums.")
        if not (self.data.is_file() and self.table.is_file()):
            raise damaged
        with self.data.open("rb") as data, self.table.open("rb") as table:
            position = 0
            while entry := table.read(_ENTRY.itemsize):
                stop, digest = int.from_bytes(entry[:8], "little"), hashlib.sha256()
                while position < stop and (piece := data.read(min(CHUNK_BYTES, stop - position))):
                    digest.update(piece)
                    position += len(piece)
                if entry != _table_entry(position, digest.digest()):
                    raise damaged
            if data.read(1):
                raise damaged

    def split(self, share: float) -> tuple[Spans, Spans]:
        """Training and validation spans, with about `share` of the bytes held out.

        Whole documents are held out if they can make up that share. Otherwise, as for a single file,
        the tail of each is. In hash order, copies of a document fall on one side.
        """
        offsets, order = self._in_hash_order()
        starts, stops = offsets[:-1], offsets[1:]
        if (held := held_out_documents(np.diff(offsets)[order], share)) is not None:
            return _shuffled(starts, stops, order[~held]), _shuffled(starts, stops, order[held])
        cuts = starts + ((stops - starts) * (1 - share)).astype(np.int64)
        if self.holds_ids:
            cuts -= cuts % _ID_BYTES
        else:
            with self.data.open("rb") as file:
                cuts = np.array([_character_start(file, cut) for cut in cuts])
        return _shuffled(starts, cuts, order), _shuffled(cuts, stops, order)

    def read(self, spans: Spans, documents: int = 0, offset: int = 0) -> Iterator[Chunk]:
        """The spans in chunks of bounded size, after so many whole `documents`, and `offset` bytes of the next."""
        with self.data.open("rb", buffering=0) as file:  # A buffer would read more than a short document.
            for first, stop in _rows(spans[documents:]):
                start, offset = first + offset, 0
                while start < stop:
                    file.seek(start)
                    chunk = file.read(min(CHUNK_BYTES, stop - start))
                    if start + len(chunk) < stop and not self.holds_ids:
                        chunk = next(found[0] for cut in _CUTS if (found := cut.match(chunk)))
                    yield Chunk(chunk, start == first, start + len(chunk) == stop)
                    start += len(chunk)

    def _in_hash_order(self) -> tuple[NDArray[np.int64], NDArray[np.unsignedinteger]]:
        """The offsets between the documents, and the documents' numbers as sorted by their hashes."""
        entries = np.fromfile(self.table, _ENTRY)
        order = np.argsort(entries["hash"], kind="stable").astype(np.min_scalar_type(len(entries)))
        return np.insert(entries["stop"], 0, 0), order


def size(spans: Spans) -> int:
    return int(spans[:, 1].sum() - spans[:, 0].sum())


def _table_entry(stop: int, digest: bytes) -> bytes:
    return stop.to_bytes(8, "little") + digest[:8]


def _character_start(file: BinaryIO, offset: int) -> int:
    file.seek(offset)
    return _character_start(file, offset - 1) if b"\x80" <= file.read(1) <= b"\xbf" else offset


def _rows(spans: Spans) -> Iterator[list[int]]:
    for first in range(0, len(spans), _BLOCK_SPANS):
        yield from spans[first : first + _BLOCK_SPANS].tolist()


def _shuffled(starts: NDArray[np.int64], stops: NDArray[np.int64], chosen: NDArray[np.unsignedinteger]) -> Spans:
    """The chosen spans in random order, since sorting by hash has put the copies of a document side by side."""
    chosen = chosen[(stops > starts)[chosen]]
    spans = np.empty((len(chosen), 2), np.int64)
    for first in range(0, len(chosen), _BLOCK_SPANS):  # At once, the permutation would take more memory than the rest.
        block = np.arange(first, min(first + _BLOCK_SPANS, len(chosen)))
        documents = chosen[permute(block, len(chosen), seed=0)]
        spans[block] = np.column_stack([starts[documents], stops[documents]])
    return spans
