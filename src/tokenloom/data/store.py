"""The token store: a folder of memory-mapped token files, and the record that describes them.

Each split of each source is one stream of tokens. It begins with an end-of-text token, and each
document ends in one, so every token of text has something before it to be predicted from.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core import files
from tokenloom.core.fingerprints import fingerprint
from tokenloom.text.files import read_tokenizer, write_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, encode_batch, unknown_id

VERSION = 1
Split = Literal["train", "validation"]

_BATCH_CHARACTERS = 1 << 22
_BATCH_CHUNKS = 1 << 14


@dataclass(frozen=True)
class Store:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Store":
        return cls(folder, files.read_record(folder / "store.json", "store", VERSION))

    def verify(self) -> None:
        files.verify(self.folder, self.record["files"])

    @property
    def sources(self) -> range:
        return range(len(self.record["sources"]))

    @property
    def fingerprint(self) -> str:
        """Changes when any token does."""
        return fingerprint({name: value for name, value in self.record["files"].items() if "json" not in name})

    def count(self, split: Split, what: Literal["tokens", "documents", "bytes", "unknown"]) -> int:
        return sum(source[split][what] for source in self.record["sources"])

    def tokens(self, source: int, split: Split) -> NDArray[Any]:
        return np.memmap(self.folder / f"{source}.{split}.tokens", _dtype(self.record["vocab_size"]), "r")

    def boundaries(self, source: int, split: Split) -> NDArray[np.int64]:
        """Where the end-of-text tokens are, the opening one included."""
        return np.fromfile(self.folder / f"{source}.{split}.boundaries", "<i8")

    def tokenizer(self) -> JsonTokenizer | None:
        """The tokenizer that wrote the store, unless that was a user's own object."""
        return read_tokenizer(self.folder, self.record["tokenizer"])


def write_split(
    folder: Path, source: int, split: Split, chunks: Iterable[tuple[str, bool]], tokenizer: Tokenizer
) -> dict[str, int]:
    """Tokenize (text, ends its document) chunks into the split's two files. Returns its counts."""
    dtype, eot = _dtype(tokenizer.vocab_size), np.array([tokenizer.eot_id], np.uint32)
    counts = {"tokens": 0, "documents": 0, "unknown": 0}  # The opening token is not counted.
    with (
        (folder / f"{source}.{split}.tokens").open("wb") as tokens,
        (folder / f"{source}.{split}.boundaries").open("wb") as boundaries,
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


def seal(folder: Path, tokenizer: Tokenizer, record: dict[str, Any]) -> Store:
    """Add the tokenizer and the record, with a checksum of each file, to the written splits."""
    about = write_tokenizer(folder, tokenizer)
    record |= {"vocab_size": tokenizer.vocab_size, "tokenizer": about, "files": files.checksums(folder)}
    files.write_record(folder / "store.json", "store", VERSION, record)
    return Store.open(folder)


def _dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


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
