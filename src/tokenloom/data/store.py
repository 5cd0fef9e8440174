"""The token store: a folder of memory-mapped token files, and the record that describes them.

Every source has a training and a validation split, each with its tokens in one file. What else a store holds is up
to the `StoreWriter` of its task.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import DamagedError
from tokenloom.core.fingerprints import fingerprint
from tokenloom.sources.io.notes import Note, log_notes
from tokenloom.storage.atomic import atomic_write, discard
from tokenloom.storage.integrity import checksums, confine, verify_checksums
from tokenloom.storage.records import parse_record, read_record, write_record
from tokenloom.storage.run_folder import STORE_RECORD
from tokenloom.text.files import TokenizerRecord

log = logging.getLogger(__name__)

VERSION = 1
Split = Literal["train", "validation"]
SPLITS: tuple[Split, Split] = ("train", "validation")


@dataclass(frozen=True)
class Counts:
    """The size of one split of one source. Documents are also chats, preference pairs and episodes."""

    tokens: int
    documents: int
    bytes: int = 0
    unknown: int = 0
    frames: int = 0


@dataclass(frozen=True)
class SourceCounts:
    train: Counts
    validation: Counts


@dataclass(frozen=True)
class Store:
    folder: Path
    kind: str
    vocab_size: int
    validation: float
    """The share of the data that is held out."""
    sources: list[SourceCounts] = field(hash=False)
    files: dict[str, str] = field(hash=False)
    record: dict[str, Any] = field(hash=False)
    """All of store.json, for the entries that only the store's writer knows."""
    tokenizer: TokenizerRecord | None = None
    opening: tuple[int, ...] = ()
    """The ids that each document of plain text begins with, such as a BOS token."""
    notes: list[list[Note]] | None = field(default=None, hash=False)
    """What was left out of each source. An older store kept no account."""

    @classmethod
    def open(cls, folder: Path) -> "Store":
        record = read_record(folder / STORE_RECORD, "store", VERSION)
        return parse_record(record | {"folder": folder, "record": record}, cls, folder / STORE_RECORD)

    def verify(self, writer: "type[StoreWriter]") -> None:
        """Check the checksums and, since anyone can compute those, that every id and offset is within its bounds."""
        confine(self.folder, self.folder.iterdir())
        verify_checksums(self.folder, self.files)
        splits = [(source, split) for source in range(len(self.sources)) for split in SPLITS]
        if not splits or not all(self._has_tokens(*each) and writer.is_sound(self, *each) for each in splits):
            raise DamagedError(f"{self.folder} is damaged: its files disagree with its record.")

    @property
    def fingerprint(self) -> str:
        """A hash that changes when any token does."""
        return fingerprint({name: value for name, value in self.files.items() if "json" not in name})

    def counts(self, source: int, split: Split) -> Counts:
        return getattr(self.sources[source], split)

    def count(self, split: Split, what: Literal["tokens", "documents", "bytes", "unknown", "frames"]) -> int:
        """The total over all sources."""
        return sum(getattr(getattr(source, split), what) for source in self.sources)

    def log_notes(self, source_names: Sequence[str]) -> None:
        log_notes(self.notes or [], source_names)

    def file_size(self, source: int, split: Split, suffix: str) -> int:
        """The bytes in one of a split's files, or -1 if the record does not cover that file."""
        path = split_file(self.folder, source, split, suffix)
        return path.stat().st_size if path.name in self.files else -1

    def tokens(self, source: int, split: Split) -> NDArray[Any]:
        return mapped(split_file(self.folder, source, split, "tokens"), token_dtype(self.vocab_size), 1)[:, 0]

    def boundaries(self, source: int, split: Split) -> NDArray[np.int64]:
        """The offsets at which the sequences of a split begin and end."""
        return np.fromfile(split_file(self.folder, source, split, "boundaries"), "<i8")

    def _has_tokens(self, source: int, split: Split) -> bool:
        present = self.file_size(source, split, "tokens") >= 0
        return present and int(self.tokens(source, split).max(initial=0)) < self.vocab_size


@dataclass(frozen=True)
class StoreDataset(ABC):
    """One split of a store as a map-style data set. Its examples are numbered source after source."""

    store: Store
    split: Split

    def __getstate__(self) -> dict[str, Any]:
        # Cached properties are left out, so another process maps the files itself instead of receiving every token.
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    @abstractmethod
    def counts(self) -> list[int]:
        """The number of examples in each source."""

    def __len__(self) -> int:
        return sum(self.counts)

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def take(self, indices: Sequence[int]) -> list[Any]:
        """The examples of a micro-batch. A subclass may make them faster together than one by one."""
        return [self[index] for index in indices]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of an example, and its index within that source."""
        for source, count in enumerate(self.counts):
            if index < count:
                return source, index
            index -= count
        raise IndexError(index)


class StoreWriter(ABC):
    """Turns the data of one task into the files of a store."""

    kind: str
    """The task's `data.kind`."""

    @abstractmethod
    def is_current(self, store: Store) -> bool:
        """Whether an intact store of this kind was written from the same data and settings."""

    @abstractmethod
    def write(self, folder: Path) -> dict[str, Any]:
        """Write the files. Returns the record, with `kind`, `vocab_size`, `validation` and `sources` of `Store`."""

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        """Whether the writer's own files of a split agree with its tokens and its counts."""
        return True


def prepare_store(folder: Path, writer: StoreWriter, accept: Callable[[Store], object] | None = None) -> Store:
    """Reuse the store in `folder` if it is intact and current, and otherwise replace it atomically.

    `accept` sees a new store before that takes the place of an older one, and may raise to refuse it.
    """
    if (old := _intact_store(folder, writer)) and writer.is_current(old):
        return old
    with atomic_write(folder) as staging:
        staging.mkdir()
        record = writer.write(staging)
        write_record(staging / STORE_RECORD, "store", VERSION, record | {"files": checksums(staging)})
        if accept:
            accept(Store.open(staging))
        if folder.exists():
            discard(folder)
    return Store.open(folder)


def _intact_store(folder: Path, writer: StoreWriter) -> Store | None:
    try:
        if folder.exists() and (store := Store.open(folder)).kind == writer.kind:
            store.verify(type(writer))
            return store
    except DamagedError as error:
        log.warning("%s The token store will be written again.", error)
    return None


def split_file(folder: Path, source: int, split: Split, suffix: str) -> Path:
    return folder / f"{source}.{split}.{suffix}"


def mapped(path: Path, dtype: str, width: int) -> NDArray[Any]:
    """A file as a memory-mapped array of rows."""
    size = path.stat().st_size if path.is_file() else -1
    if size < 0 or width < 1 or size % (width * np.dtype(dtype).itemsize):
        raise DamagedError(f"{path} is damaged: it is missing, or does not hold whole rows.")
    return np.asarray(np.memmap(path, dtype, "r") if size else np.empty(0, dtype)).reshape(-1, width)


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"
