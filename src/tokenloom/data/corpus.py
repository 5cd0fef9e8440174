"""What the stores of text and of chats share: finding and hashing the files, and fitting or keeping the tokenizer."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.core.settings import to_dict
from tokenloom.data.config import DataConfig
from tokenloom.data.store import Split, Store, StoreWriter
from tokenloom.sources.text.files import find_files
from tokenloom.storage.records import parse_record
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import write_tokenizer
from tokenloom.text.fit import fit_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer

_ALWAYS_HASH_BYTES = 16_000_000  # A larger file is hashed again only if its size or its times have changed.

FileHash = tuple[str, int, int, int]  # The SHA-256, the size, and the modification and change times.


class _Asked(msgspec.Struct):
    validation: float | None
    tokenizer: dict[str, Any] | None


class _Provenance(msgspec.Struct):
    """The entries of store.json that say what the store was written from."""

    inputs: str
    hashes: dict[str, FileHash]
    asked: _Asked


class CorpusWriter(StoreWriter):
    """`tokenizer` is the one to use, or the settings of one to fit on the training split."""

    def __init__(self, kind: str, data: DataConfig, tokenizer: Tokenizer | TokenizerConfig) -> None:
        self.kind, self.data, self._tokenizer = kind, data, tokenizer
        self.files = [find_files(source.path) for source in data.sources]
        self._hashes: dict[str, FileHash] = {}

    @abstractmethod
    def write_splits(self, folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
        """Write the splits of each source. Returns the tokenizer, and the record's `validation` and `sources`."""

    def tokenizer_for(self, training_text: Iterable[str], text_bytes: int) -> Tokenizer:
        if isinstance(self._tokenizer, TokenizerConfig):
            return fit_tokenizer(self._tokenizer, training_text, text_bytes)
        return self._tokenizer

    def is_current(self, store: Store) -> bool:
        stored, tokenizer = parse_record(store.record, _Provenance, store.folder), self._tokenizer
        same_files = bool(self.files) and stored.inputs == self._fingerprint_inputs(stored.hashes)
        if not same_files or self.data.validation not in (store.validation, stored.asked.validation):
            return False
        if isinstance(tokenizer, TokenizerConfig):
            return stored.asked.tokenizer == to_dict(tokenizer)
        # A user's own tokenizer may have changed in ways that cannot be seen from here.
        if not isinstance(tokenizer, JsonTokenizer) or store.tokenizer is None:
            return False
        return (store.tokenizer.fingerprint, store.tokenizer.conventions) == (
            tokenizer.fingerprint,
            tokenizer.conventions,
        )

    def write(self, folder: Path) -> dict[str, Any]:
        inputs = self._fingerprint_inputs({})
        tokenizer, record = self.write_splits(folder)
        fitted = to_dict(self._tokenizer) if isinstance(self._tokenizer, TokenizerConfig) else None
        return record | {
            "kind": self.kind,
            "inputs": inputs,
            "hashes": {name: entry for name, entry in self._hashes.items() if entry[1] > _ALWAYS_HASH_BYTES},
            "asked": {"validation": self.data.validation, "tokenizer": fitted},
            "vocab_size": tokenizer.vocab_size,
            "tokenizer": write_tokenizer(folder, tokenizer),
        }

    def _fingerprint_inputs(self, known: dict[str, FileHash]) -> str:
        """A hash of the files' contents and of how they are read. It does not depend on their names."""
        known, sources = known | self._hashes, []
        for source, paths in zip(self.data.sources, self.files, strict=True):
            for path in paths:
                stat, entry = path.stat(), known.get(str(path))
                stamp = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                self._hashes[str(path)] = entry if entry and entry[1:] == stamp else (file_fingerprint(path), *stamp)
            contents = sorted([self._hashes[str(path)][0], *path.suffixes] for path in paths)
            sources.append([source.column, source.encoding, contents])
        return fingerprint(sources)


def has_sound_boundaries(store: Store, source: int, split: Split, sequences: int) -> bool:
    """Whether the boundaries cut the split's tokens, in order, into this many sequences."""
    if store.file_size(source, split, "boundaries") != 8 * (sequences + 1) or sequences < 0:
        return False
    ends = store.boundaries(source, split)
    return (ends[0], ends[-1]) == (0, store.counts(source, split).tokens) and bool((ends[1:] >= ends[:-1]).all())
