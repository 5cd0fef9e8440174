"""From files to a token store: read, split, fit the tokenizer, tokenize. Or reuse the store."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.core.errors import require
from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.core.settings import to_dict
from tokenloom.data.chat.writer import write_conversations
from tokenloom.data.config import DataConfig
from tokenloom.data.store import Split, Store, intact_store, seal, write_split
from tokenloom.data.text import spool as spooling
from tokenloom.data.text.spool import Spans
from tokenloom.sources.text.documents import Document, read_documents
from tokenloom.sources.text.files import find_files
from tokenloom.storage.atomic import atomic_write, discard
from tokenloom.text import fit
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import write_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer

log = logging.getLogger(__name__)

Documents = Iterable[Document | str]

_FIT_BYTES = 32_000_000  # A BPE is fitted on an even sample of this size, which bounds its memory.
_VALIDATION_BYTES = 16_000_000
_ALWAYS_HASH_BYTES = 16_000_000


def prepare_store(
    folder: Path,
    data: DataConfig,
    tokenizer: Tokenizer | TokenizerConfig,
    documents: Documents | None = None,
    accept: Callable[[Store], object] | None = None,
) -> Store:
    """The store in `folder`, written anew unless the one there was made from the same inputs.

    `tokenizer` is the one to use, or the settings of one to fit. `documents` replaces the files.
    `accept` may raise to refuse a new store, before it takes the place of an older one.
    """
    found = [] if documents is not None else [(s, find_files(s.path)) for s in data.sources]
    old, kind = intact_store(folder), data.kind or "text"
    hashes = _hash_files([path for _, paths in found for path in paths], old.record.get("hashes", {}) if old else {})
    inputs = fingerprint(
        [[s.column, s.encoding, sorted([hashes[str(p)][0], *p.suffixes] for p in paths)] for s, paths in found]
    )
    if old and found and old.kind == kind and old.record["inputs"] == inputs and _same_settings(old, data, tokenizer):
        return old

    def settle(texts: Iterable[str], size: int) -> Tokenizer:
        return _fit(tokenizer, texts, size) if isinstance(tokenizer, TokenizerConfig) else tokenizer

    with atomic_write(folder) as staging:
        staging.mkdir()
        if kind == "text":
            sources: list[Documents] = [read_documents(p, column=s.column, encoding=s.encoding) for s, p in found]
            chosen, record = _write_text(staging, data, sources or [documents or ()], settle)
        else:
            chosen, record = write_conversations(staging, data, [paths for _, paths in found], settle)
        asked = {
            "validation": data.validation,
            "tokenizer": to_dict(tokenizer) if isinstance(tokenizer, TokenizerConfig) else None,
        }
        large = {name: entry for name, entry in hashes.items() if entry[1] > _ALWAYS_HASH_BYTES}
        record |= {"kind": kind, "inputs": inputs, "hashes": large, "asked": asked}
        new = seal(staging, record | {"vocab_size": chosen.vocab_size, "tokenizer": write_tokenizer(staging, chosen)})
        if accept:
            accept(new)
        if folder.exists():
            discard(folder)
    return Store.open(folder)


def _write_text(
    folder: Path, data: DataConfig, sources: Sequence[Documents], tokenizer: Callable[[Iterable[str], int], Tokenizer]
) -> tuple[Tokenizer, dict[str, Any]]:
    """As `write_conversations`. The text is read once, into a spool."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        log.info("Reading the text.")
        spans = [spooling.append(spool, source) for source in sources]
        require(all(map(len, spans)), "There is no text to read.")
        total = sum(map(spooling.size, spans))
        share = min(0.1, _VALIDATION_BYTES / total) if data.validation is None else data.validation
        splits = [spooling.split(spool, each, share) for each in spans]
        del spans
        texts = (text for train, _ in splits for text, _ in spooling.read(spool, train))
        chosen = tokenizer(texts, sum(spooling.size(train) for train, _ in splits))
        log.info("Tokenizing %s bytes.", f"{total:,}")
        counts = [_write_source(folder, i, spool, *both, chosen) for i, both in enumerate(splits)]
    return chosen, {"validation": share, "sources": counts}


def _hash_files(paths: Sequence[Path], known: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """[hash, size, modified, changed] by path. A known file is not read again while the rest agree."""
    hashes = {}
    for path in paths:
        stat, entry = path.stat(), known.get(str(path), [])
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        hashes[str(path)] = entry if entry[1:] == stamp else [file_fingerprint(path), *stamp]
    return hashes


def _same_settings(store: Store, data: DataConfig, tokenizer: Tokenizer | TokenizerConfig) -> bool:
    record = store.record
    if data.validation not in (record["validation"], record["asked"]["validation"]):
        return False
    if isinstance(tokenizer, TokenizerConfig):
        return record["asked"]["tokenizer"] == to_dict(tokenizer)
    # A user's own tokenizer may have changed in ways that cannot be seen from here.
    stored = record["tokenizer"] or {}
    if not isinstance(tokenizer, JsonTokenizer):
        return False
    return (stored.get("fingerprint"), stored.get("conventions")) == (
        tokenizer.fingerprint,
        to_dict(tokenizer.conventions),
    )


def _fit(config: TokenizerConfig, texts: Iterable[str], size: int) -> Tokenizer:
    if config.kind == "byte":
        return fit.byte_tokenizer()
    if config.kind == "char":
        return fit.fit_chars(texts)
    sample = list(_sample(texts, _FIT_BYTES / max(1, size)))
    vocab_size = config.vocab_size or fit.default_vocab_size(size, sample)
    log.info("Fitting a BPE tokenizer of up to %s tokens.", f"{vocab_size:,}")
    return fit.fit_bpe(sample, vocab_size)


def _sample(texts: Iterable[str], share: float) -> Iterator[str]:
    seen = kept = 0
    for text in texts:
        if kept <= share * seen:
            kept += len(text)
            yield text
        seen += len(text)


def _write_source(
    folder: Path, source: int, spool: BinaryIO, train: Spans, validation: Spans, tokenizer: Tokenizer
) -> dict[Split, dict[str, int]]:
    splits: dict[Split, Spans] = {"train": train, "validation": validation}
    return {
        name: write_split(folder, source, name, spooling.read(spool, spans), tokenizer)
        | {"bytes": spooling.size(spans)}
        for name, spans in splits.items()
    }
