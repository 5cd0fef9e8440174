"""A temporary file of all documents as UTF-8, in an order that depends on their text alone.

The spool lets the files be parsed once, however many passes follow, and it forgets their
names, formats and encodings. A span is a row [start, stop) of byte offsets into it.
"""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.seeds import permute
from tokenloom.data.splits import held_out_documents
from tokenloom.sources.text.documents import Document

Spans = NDArray[np.int64]

CHUNK_BYTES = 1 << 16
# Where a long document may be cut, best first. No pre-tokenizer in common use joins a word to the
# space after it, and few join a line break to the next line. The last is any character boundary.
_CUTS = [re.compile(rb".*%s" % cut, re.DOTALL) for cut in (rb"\S(?= \S)", rb"\S\n(?=\S)", rb".(?=[^\x80-\xbf])")]


def append(spool: BinaryIO, documents: Iterable[Document | str]) -> Spans:
    """Write the documents, and return the spans of those that are not empty, sorted by their hash."""
    offsets, hashes = array("q", [spool.seek(0, 2)]), bytearray()
    position = offsets[0]
    for document in documents:
        digest = hashlib.sha256()
        for piece in (document,) if isinstance(document, str) else document.pieces:
            encoded = piece.encode()
            digest.update(encoded)
            position += spool.write(encoded)
        if position > offsets[-1]:
            offsets.append(position)
            hashes += digest.digest()[:8]
    order = np.argsort(np.frombuffer(hashes, dtype=">u8"), kind="stable")
    return np.lib.stride_tricks.sliding_window_view(offsets, 2)[order] if hashes else np.empty((0, 2), np.int64)


def size(spans: Spans) -> int:
    return int(spans[:, 1].sum() - spans[:, 0].sum())


def split(spool: BinaryIO, spans: Spans, share: float) -> tuple[Spans, Spans]:
    """Training and validation spans, with about `share` of the bytes held out.

    Whole documents are held out if they can make up that share. Otherwise, as for a single file,
    the tail of each is. In hash order, copies of a document fall on one side.
    """
    if (held := held_out_documents(spans[:, 1] - spans[:, 0], share)) is not None:
        train, validation = spans[~held], spans[held]
    else:
        cuts = [_boundary(spool, start + int((stop - start) * (1 - share))) for start, stop in spans]
        train, validation = np.column_stack([spans[:, 0], cuts]), np.column_stack([cuts, spans[:, 1]])
    return _shuffled(train), _shuffled(validation)


def read(spool: BinaryIO, spans: Spans) -> Iterator[tuple[str, bool]]:
    """The text in chunks of bounded size, each with whether it ends its document."""
    for block in range(0, len(spans), 4096):
        for start, stop in spans[block : block + 4096].tolist():
            while start < stop:
                spool.seek(start)
                chunk = spool.read(min(CHUNK_BYTES, stop - start))
                if start + len(chunk) < stop:
                    chunk = next(found[0] for cut in _CUTS if (found := cut.match(chunk)))
                start += len(chunk)
                yield chunk.decode(), start == stop


def _boundary(spool: BinaryIO, offset: int) -> int:
    """The start of the character that `offset` lies in."""
    spool.seek(offset)
    return _boundary(spool, offset - 1) if b"\x80" <= spool.read(1) <= b"\xbf" else offset


def _shuffled(spans: Spans) -> Spans:
    """Shuffle the spans, since sorting by hash has put the copies of a document side by side."""
    spans = spans[spans[:, 1] > spans[:, 0]]
    return spans[permute(np.arange(len(spans)), len(spans), seed=0)]
