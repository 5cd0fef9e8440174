"""The token store: a folder of memory-mapped token files, and the record that describes them.

Every source has a training and a validation split, each with its tokens in one file. What else a store holds is up
to the `StoreWriter` of its task.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import DamagedError
from tokenloom.core.fingerprints import fingerprint
from tokenloom.data.blocks import INDEX, SUSPECT, Blocks, Checked, mapped
from tokenloom.sources.io.notes import Note, log_notes
from tokenloom.storage.integrity import confine, verify_checksums
from tokenloom.storage.records import parse_record, read_record
from tokenloom.storage.run_folder import FRAMES, STORE_RECORD
from tokenloom.text.files import TokenizerRecord

VERSION = 1
Split = Literal["train", "validation"]
SPLITS: tuple[Split, Split] = ("train", "validation")

_ALWAYS_VERIFY_BYTES = 64_000_000  # This much is checked in some hundredths of a second.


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

    indexed: tuple[str, ...] = ()
    """The files that have block checksums. An older store has none, and is read whole at each launch."""
    settings: dict[str, Any] | None = field(default=None, hash=False)
    """What `tokenloom data prepare` was given and chose. A run's own store has the run's settings instead."""

    @classmethod
    def open(cls, folder: Path) -> "Store":
        record = read_record(folder / STORE_RECORD, "store", VERSION)
        return parse_record(record | {"folder": folder, "record": record}, Store, folder / STORE_RECORD)

    def verify(self, writer: "type[StoreWriter]", thorough: bool = False) -> None:
        """Check the checksums and, since anyone can compute those, that the files agree with the counts.

        Unless this is `thorough`, the indexed files of a large store are left to be checked as they are read, and
        a store that this process has verified is not read again while no file of it has changed.
        """
        paths = sorted([*self.folder.iterdir(), *self.folder.glob("*/*")])
        confine(self.folder, paths)
        if thorough:
            self._verify_files(writer, thorough=True)
        else:
            stats = {path: path.stat() for path in paths if path.is_file()}
            self._verify_once(writer, tuple((path, s.st_ino, s.st_size, s.st_ctime_ns) for path, s in stats.items()))

    @lru_cache(maxsize=64)  # noqa: B019 (It must outlive the object: a launch opens its store several times.)
    def _verify_once(self, writer: "type[StoreWriter]", file_stamps: object) -> None:
        self._verify_files(writer, thorough=False)

    def _verify_files(self, writer: "type[StoreWriter]", thorough: bool) -> None:
        suspect = self.folder / INDEX / SUSPECT
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in self.indexed):
            raise DamagedError(f"{self.folder} is damaged: its record names a file outside it.")
        large = [self.checked(name, mapped(self.folder / name, "u1", 1)) for name in self.indexed]
        verify_checksums(self.folder, {name: value for name, value in self.files.items() if name not in self.indexed})
        splits = [(source, split) for source in range(len(self.sources)) for split in SPLITS]
        if not splits or not all(
            self.file_size(*each, "tokens") >= 0 and writer.is_sound(self, *each) for each in splits
        ):
            raise DamagedError(f"{self.folder} is damaged: its files disagree with its record.")
        if thorough or suspect.exists() or sum(map(len, large)) < _ALWAYS_VERIFY_BYTES:
            tokens = [self.token_file(*each) for each in splits]
            for file in {each.path: each for each in [*large, *tokens]}.values():
                file.check_all()
            with contextlib.suppress(OSError):  # A shared store may be read-only.
                suspect.unlink()

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when any token does."""
        return files_fingerprint(self.files)

    @property
    def frames(self) -> Path:
        """The frame cache. A prepared store holds its own, and a run has it beside its store."""
        return self.folder / FRAMES if self.settings else self.folder.with_name(FRAMES)

    def place(self, source: int) -> tuple["Store", int]:
        """The store whose folder holds the files of a source, and the number that the source has there."""
        return self, source

    def checked(self, name: str, array: NDArray[Any]) -> Checked:
        """The mapped file `name`, to be checked as it is read."""
        blocks = Blocks(self.folder, name, self.fingerprint, array) if name in self.indexed else None
        return Checked(self.folder / name, array, blocks)

    def counts(self, source: int, split: Split) -> Counts:
        return getattr(self.sources[source], split)

    def count(self, split: Split, what: Literal["tokens", "documents", "bytes", "unknown", "frames"]) -> int:
        """The total over all sources."""
        return sum(getattr(getattr(source, split), what) for source in self.sources)

    def log_notes(self, source_names: Sequence[str]) -> None:
        log_notes(self.notes or [], source_names)

    def file_size(self, source: int, split: Split, suffix: str) -> int:
        """The bytes in one of a split's files, or -1 if the record does not cover that file."""
        name = split_name(source, split, suffix)
        return (self.folder / name).stat().st_size if name in self.files else -1

    def array(self, source: int, split: Split, suffix: str, dtype: str) -> Checked:
        """One of a split's files."""
        store, number = self.place(source)
        name = split_name(number, split, suffix)
        return store.checked(name, mapped(store.folder / name, dtype, 1)[:, 0])

    def token_file(self, source: int, split: Split) -> Checked:
        return replace(self.array(source, split, "tokens", token_dtype(self.vocab_size)), limit=self.vocab_size)

    def tokens(self, source: int, split: Split) -> NDArray[Any]:
        """All of `token_file`, which this reads to check it."""
        return self.token_file(source, split)[:]

    def boundaries(self, source: int, split: Split) -> NDArray[np.int64]:
        """The offsets at which the sequences of a split begin and end."""
        ends = self.array(source, split, "boundaries", "<i8")[:]
        if (ends[0], ends[-1]) != (0, self.counts(source, split).tokens) or (ends[1:] < ends[:-1]).any():
            raise DamagedError(f"{self.place(source)[0].folder} is damaged: its boundaries disagree with its record.")
        return ends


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
    keeps_journal: ClassVar[bool] = False
    """Whether `write` can go on in the folder that an interrupted one left. Otherwise it gets an empty folder."""
    large_suffixes: ClassVar[tuple[str, ...]] = ()
    """The files that are only read through `Store.array`. They get block checksums, and a launch passes over them."""

    @abstractmethod
    def is_current(self, store: Store) -> bool:
        """Whether an intact store of this kind was written from the same data and settings."""

    @abstractmethod
    def write(self, folder: Path) -> dict[str, Any]:
        """Write the files. Returns the record, with `kind`, `vocab_size`, `validation` and `sources` of `Store`."""

    @staticmethod
    def is_sound(store: Store, source: int, split: Split) -> bool:
        """Whether the writer's own files of a split have the sizes that its counts call for."""
        return True


def files_fingerprint(files: Mapping[str, str]) -> str:
    """Descriptions are left out, and so is the index, which follows from the rest."""
    return fingerprint(
        {name: value for name, value in files.items() if "json" not in name and not name.startswith(f"{INDEX}/")}
    )


def split_name(source: int, split: Split, suffix: str) -> str:
    return f"{source}.{split}.{suffix}"


def split_file(folder: Path, source: int, split: Split, suffix: str) -> Path:
    return folder / split_name(source, split, suffix)


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"
