"""From text files to a token store: read, split, fit the tokenizer, and tokenize.

Each split is one stream of tokens. It begins with an end-of-text token, and each document ends in one, so every
token of text has something before it to be predicted from. The boundaries are the positions of those tokens.
"""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import require
from tokenloom.data.config import DataConfig
from tokenloom.data.corpus import CorpusWriter, has_sound_boundaries
from tokenloom.data.splits import validation_share
from tokenloom.data.store import SPLITS, Split, Store, split_file, token_dtype
from tokenloom.data.text import spool
from tokenloom.sources.text.documents import Document, read_documents
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import Tokenizer, encode_batch, unknown_id

log = logging.getLogger(__name__)

Documents = Iterable[Document | str]

_MAX_VALIDATION_BYTES = 16_000_000
_BATCH_CHARACTERS = 1 << 22
_BATCH_CHUNKS = 1 << 14


class TextWriter(CorpusWriter):
    """`documents` takes the place of files."""

    def __init__(self, data: DataConfig, tokenizer: Tokenizer | TokenizerConfig, documents: Documents | None = None):
        super().__init__(data.kind or "text", data, tokenizer)
        self._documents = documents

    def write_splits(self, folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
        sources: list[Documents] = [] if self._documents is None else [self._documents]
        sources += [
            read_documents(paths, column=source.column, encoding=source.encoding)
            for source, paths in zip(self.data.sources, self.files, strict=True)
        ]
        with tempfile.TemporaryFile(dir=folder) as file:
            log.info("Reading the text.")
            spans = [spool.append(file, source) for source in sources]
            require(all(map(len, spans)), "There is no text to read.")
            total = sum(map(spool.size, spans))
            share = validation_share(self.data.validation, total, _MAX_VALIDATION_BYTES)
            splits = [spool.split(file, each, share) for each in spans]
            del spans  # On a large corpus, these take much of the memory.
            training_text = (text for train, _ in splits for text, _ in spool.read(file, train))
            tokenizer = self.tokenizer_for(training_text, sum(spool.size(train) for train, _ in splits))
            log.info("Tokenizing %s bytes.", f"{total:,}")
            counts: list[dict[Split, dict[str, int]]] = [{} for _ in splits]
            for source, both in enumerate(splits):
                for split, own in zip(SPLITS, both, strict=True):
                    written = _write_split(folder, source, split, spool.read(file, own), tokenizer)
                    counts[source][split] = written | {"bytes": spool.size(own)}
        return tokenizer, {"validation": share, "sources": counts}

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        counts = store.counts(source, split)
        whole = counts.tokens == len(store.tokens(source, split)) - 1 and counts.bytes >= counts.documents
        return whole and has_sound_boundaries(store, source, split, counts.documents)


def _write_split(
    folder: Path, source: int, split: Split, chunks: Iterable[tuple[str, bool]], tokenizer: Tokenizer
) -> dict[str, int]:
    """Tokenize chunks of text, each with whether it ends its document, into the split's files. Returns its counts."""
    dtype, eot = token_dtype(tokenizer.vocab_size), np.array([tokenizer.eot_id], np.uint32)
    counts = {"tokens": 0, "documents": 0, "unknown": 0}  # The opening token is not counted.
    with (
        split_file(folder, source, split, "tokens").open("wb") as tokens,
        split_file(folder, source, split, "boundaries").open("wb") as boundaries,
    ):
        tokens.write(eot.astype(dtype).tobytes())
        boundaries.write(bytes(8))
        for batch in _batched(chunks):
            texts, ends = zip(*batch, strict=True)
            encoded = encode_batch(tokenizer, texts)
            stops = np.cumsum([len(ids) for ids in encoded])[list(ends)]
            ids = np.concatenate(encoded)
            counts["unknown"] += int(np.count_nonzero(ids == unknown_id(tokenizer)))
            tokens.write(np.insert(ids, stops, eot).astype(dtype).tobytes())
            boundaries.write((counts["tokens"] + stops + np.arange(1, len(stops) + 1)).astype("<i8").tobytes())
            counts["tokens"] += len(ids) + len(stops)
            counts["documents"] += len(stops)
    return counts


def _batched(chunks: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    batch, characters = [], 0
    for chunk in chunks:
        batch.append(chunk)
        characters += len(chunk[0])
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_CHUNKS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
