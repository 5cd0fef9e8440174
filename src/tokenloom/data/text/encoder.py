"""From chunks of documents to the stream of a store's tokens. It runs in as many processes as there are cores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.data.corpus import DocumentEncoder
from tokenloom.data.store import token_dtype
from tokenloom.data.text.spool import Chunk
from tokenloom.sources.io.notes import Notes
from tokenloom.text.tokenizer import Tokenizer, encode_batch, text_bytes, unknown_id


class ChunkBatch(NamedTuple):
    chunks: Sequence[Chunk]
    holds_ids: bool


class Encoded(NamedTuple):
    tokens: NDArray[np.unsignedinteger]
    ends: NDArray[np.int64]
    """How many of the tokens reach to the end of each document that ends in this batch, its end-of-text included."""
    bytes: int
    """The size of the text in UTF-8."""
    unknown: int
    notes: dict[int, Notes]
    """What is amiss in a document, by how many documents end before it in this batch."""


class ChunkEncoder:
    def __init__(self, tokenizer: Tokenizer, add_bos: bool) -> None:
        self._tokenizer = tokenizer
        self._documents = DocumentEncoder(tokenizer, add_bos)

    def __call__(self, batch: ChunkBatch) -> Encoded:
        tokenizer, chunks = self._tokenizer, batch.chunks
        notes: dict[int, Notes] = {}
        if batch.holds_ids:
            encoded = [np.frombuffer(chunk.data, "<u4") for chunk in chunks]
            size = text_bytes(tokenizer, np.concatenate(encoded))
        else:
            texts, notes = self._texts(chunks)
            encoded = encode_batch(tokenizer, texts)
            size = sum(len(chunk.data) for chunk in chunks)
        if self._documents.opening:
            opening = np.array(self._documents.opening, np.uint32)
            encoded = [
                np.concatenate([opening, ids]) if c.is_first else ids for ids, c in zip(encoded, chunks, strict=True)
            ]
        ids = np.concatenate(encoded)
        stops = np.cumsum(list(map(len, encoded)))[[chunk.is_last for chunk in chunks]]
        tokens = np.insert(ids, stops, tokenizer.eot_id).astype(token_dtype(tokenizer.vocab_size))
        unknown = int(np.count_nonzero(ids == unknown_id(tokenizer)))
        return Encoded(tokens, stops + np.arange(1, len(stops) + 1), size, unknown, notes)

    def _texts(self, chunks: Sequence[Chunk]) -> tuple[list[str], dict[int, Notes]]:
        texts, noted, notes, document = [], {}, Notes(), 0
        for data, is_first, is_last in chunks:
            text = data.decode()
            if document not in noted and self._documents.note_spelled(text, notes):
                noted[document], notes = notes, Notes()
            texts.append(self._documents.trim(text, is_first, is_last))
            document += is_last
        return texts, noted
