"""The token store: a folder of memory-mapped token files, and the record that describes them.

Each split of each source is one stream of tokens. It begins with an end-of-text token, and each
document ends in one, so every token of text has something before it to be predicted from.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import DamagedError, malformed
from tokenloom.core.fingerprints import fingerprint
from tokenloom.storage.integrity import checksums, confine, verify_checksums
from tokenloom.storage.records import read_record, write_record
from tokenloom.text.files import read_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, encode_batch, unknown_id

log = logging.getLogger(__name__)

VERSION = 1
Split = Literal["train", "validation"]
SPLITS: tuple[Split, Split] = ("train", "validation")

_BATCH_CHARACTERS = 1 << 22
_BATCH_CHUNKS = 1 << 14
_SHAPE = {"kind": str, "vocab_size": int, "files": {"*": str}, "sources": [{split: {"*": int} for split in SPLITS}]}


@dataclass(frozen=True)
class Store:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Store":
        return cls(folder, read_record(folder / "store.json", "store", VERSION))

    def verify(self) -> None:
        """Beyond the checksums, which anyone can compute: every id and position lies within its bounds."""
        confine(self.folder, self.folder.iterdir())
        verify_checksums(self.folder, self.record["files"])
        with malformed(self.folder):
            sound = self.sources and all(self._is_sound(source, split) for source in self.sources for split in SPLITS)
        if not sound:
            raise DamagedError(f"{self.folder} is damaged: its files disagree with its record.")

    def _is_sound(self, source: int, split: Split) -> bool:
        def size(kind: str) -> int:
            name = f"{source}.{split}.{kind}"
            return (self.folder / name).stat().st_size if name in self.record["files"] else -1

        if size("tokens") < 0 or (tokens := self.tokens(source, split)).max(initial=0) >= self.record["vocab_size"]:
            return False
        counts = self.record["sources"][source][split]
        if self.kind == "robot":
            return size("chunks") == 48 * counts["frames"] and size("starts") >= 0
        ends = self.boundaries(source, split) if size("boundaries") > 0 else np.array([-1])
        return (
            self.kind in ("text", "chat", "preference")
            and (self.kind == "text" or size("scored") == len(tokens))
            and len(ends) - 1 == counts["documents"] * (2 if self.kind == "preference" else 1)
            and (ends[0], ends[-1]) == (0, counts["tokens"])
            and counts["tokens"] == len(tokens) - (self.kind == "text")
            and bool((ends[1:] >= ends[:-1]).all())
        )

    @property
    def kind(self) -> str:
        return self.record["kind"]

    @property
    def sources(self) -> range:
        return range(len(self.record["sources"]))

    @property
    def fingerprint(self) -> str:
        """Changes when any token does."""
        return fingerprint({name: value for name, value in self.record["files"].items() if "json" not in name})

    def count(self, split: Split, what: Literal["tokens", "documents", "bytes", "unknown", "frames"]) -> int:
        return sum(source[split][what] for source in self.record["sources"])

    def tokens(self, source: int, split: Split) -> NDArray[Any]:
        return mapped(self.folder / f"{source}.{split}.tokens", token_dtype(self.record["vocab_size"]), 1)[:, 0]

    def boundaries(self, source: int, split: Split) -> NDArray[np.int64]:
        """Where the end-of-text tokens are, the opening one included."""
        return np.fromfile(self.folder / f"{source}.{split}.boundaries", "<i8")

    def tokenizer(self) -> JsonTokenizer | None:
        """The tokenizer that wrote the store, unless that was a user's own object."""
        return read_tokenizer(self.folder, self.record.get("tokenizer"))


def write_split(
    folder: Path, source: int, split: Split, chunks: Iterable[tuple[str, bool]], tokenizer: Tokenizer
) -> dict[str, int]:
    """Tokenize (text, ends its document) chunks into the split's two files. Returns its counts."""
    dtype, eot = token_dtype(tokenizer.vocab_size), np.array([tokenizer.eot_id], np.uint32)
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


def seal(folder: Path, record: dict[str, Any]) -> Store:
    """Add the record, with a checksum of each file, to what has been written."""
    write_record(folder / "store.json", "store", VERSION, record | {"files": checksums(folder)})
    return Store.open(folder)


def intact_store(folder: Path) -> Store | None:
    if not folder.exists():
        return None
    try:
        store = Store.open(folder)
        store.verify()
    except DamagedError as error:
        log.warning("%s The token store will be written again.", error)
        return None
    return store


def mapped(path: Path, dtype: str, width: int) -> NDArray[Any]:
    """A file's rows, read as they are used."""
    return np.asarray(np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)).reshape(-1, width)


def token_dtype(vocab_size: int) -> str:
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
