"""What the stores of text and of chats share: fitting or keeping the tokenizer, and knowing when they are current."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from tokenloom.core.errors import DamagedError, InputError
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.resources import count_cores
from tokenloom.core.settings import to_dict
from tokenloom.data.config import DataConfig
from tokenloom.data.corpus_files import CorpusFiles, FileHash
from tokenloom.data.splits import validation_share
from tokenloom.data.store import Split, Store, StoreWriter
from tokenloom.data.writing.journal import SCRATCH, Count, Journal
from tokenloom.sources.io.notes import Notes, log_notes
from tokenloom.storage.records import parse_record
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.customize import customize, read_template
from tokenloom.text.files import TokenizerRecord, read_tokenizer, write_tokenizer
from tokenloom.text.fit import fit_tokenizer
from tokenloom.text.special_tokens import SpecialTokens
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, opening_ids

log = logging.getLogger(__name__)

_NotesState = tuple[list[tuple[str, bool, Count]], list[tuple[str, str, Count]], Count, list[str]]  # Of `Notes.state`.


class _Asked(msgspec.Struct):
    validation: float | None
    tokenizer: dict[str, Any] | None


class _Provenance(msgspec.Struct):
    """The entries of store.json that say what the store was written from."""

    inputs: str
    hashes: dict[str, FileHash]
    asked: _Asked


class DocumentEncoder:
    """What a plain document needs beside its own ids: an opening such as a BOS token, and a check for markers."""

    def __init__(self, tokenizer: Tokenizer, add_bos: bool) -> None:
        opening = opening_ids(tokenizer) if add_bos else []
        self.opening = [] if opening == [tokenizer.eot_id] else opening  # That one comes before a document anyway.
        self._special = SpecialTokens(tokenizer) if isinstance(tokenizer, JsonTokenizer) else None
        parses = isinstance(tokenizer, JsonTokenizer) and tokenizer.conventions.parse_special_tokens
        self._ends = [tokenizer.decode(ids) for ids in (self.opening, [tokenizer.eot_id])] if parses else ["", ""]

    def trim(self, text: str, is_first: bool, is_last: bool) -> str:
        """Formatted text may spell its own BOS and EOS tokens, which would then be there twice."""
        bos, eos = self._ends
        text = text.removeprefix(bos) if is_first else text
        if is_last and eos and text.rstrip().endswith(eos):
            return text.rstrip().removesuffix(eos)
        return text

    def note_spelled(self, text: str, notes: Notes) -> bool:
        """Count a text that has a placeholder or spells a special token, and say whether it is one."""
        if has_placeholder := "<image>" in text:
            notes.warn("document(s) have the placeholder <image>. It is trained on as text, without its media.")
        return (self._special is not None and self._special.note_spelled(text, "document", notes)) or has_placeholder


class CorpusWriter(StoreWriter):
    """`tokenizer` is the one to use, or the settings of one to fit on the training split."""

    keeps_journal = True
    reads_chats: ClassVar[bool] = False

    def __init__(self, kind: str, data: DataConfig, tokenizer: Tokenizer | TokenizerConfig) -> None:
        self.kind = kind
        self.data = data.with_defaults()
        self._tokenizer = tokenizer
        self.notes = [Notes(data.skip_bad_records) for _ in data.sources] or [Notes()]
        self._inputs = CorpusFiles(self.data, self.reads_chats, self.notes)
        self.files = self._inputs.sources

    @abstractmethod
    def write_splits(self, journal: Journal) -> tuple[Tokenizer, dict[str, Any]]:
        """Write the splits of each source. Returns the tokenizer, and the record's `validation` and `sources`."""

    def holds_out(self, source: int) -> bool:
        """Whether a share of this source is held out, because it has no validation files."""
        return not self.data.validation_path and not (self.files and self.files[source].validation)

    def validation_share(self, sizes: Sequence[int], most: int) -> float:
        """The share to hold out of each source that `holds_out`, given the size of each source."""
        if total := sum(size for source, size in enumerate(sizes) if self.holds_out(source)):
            return validation_share(self.data.validation, total, most)
        if self.data.validation:
            log.warning("data.validation is not used, since the data has validation files of its own.")
        return 0.0

    def tokenizer_for(self, journal: Journal, training_text: Iterable[str], text_bytes: int) -> Tokenizer:
        """The given tokenizer, or the one that an interrupted writer fitted, or else a new one."""
        if not isinstance(settings := self._tokenizer, TokenizerConfig):
            return settings
        if "tokenizer" not in journal.state:
            # The vocabulary must also spell what a chosen template adds to the text.
            texts = chain(training_text, filter(None, [read_template(settings)]))
            fitted = customize(fit_tokenizer(settings, texts, text_bytes), settings, add_bos=False)
            journal.state["tokenizer"] = write_tokenizer(journal.folder / SCRATCH, fitted)
            journal.changing(f"{SCRATCH}/tokenizer.json")
            self.save_progress(journal)
        record = parse_record(journal.state["tokenizer"], TokenizerRecord, journal.folder)
        try:
            tokenizer = read_tokenizer(journal.folder / SCRATCH, record)
        except InputError as error:
            raise DamagedError(str(error)) from None
        if tokenizer is None or tokenizer.fingerprint != record.fingerprint:
            raise DamagedError(f"The tokenizer in {journal.folder / SCRATCH} is damaged.")
        return tokenizer

    def save_progress(self, journal: Journal) -> None:
        """Save the journal with the notes, if it is time to, and if a later writer could tell that it is its own."""
        if journal.is_due and journal.state["key"]:
            journal.state["notes"] = [notes.state() for notes in self.notes]
            journal.save()

    def restore_notes(self, journal: Journal) -> None:
        """Count on from where an interrupted writer was."""
        if states := journal.entry("notes", list[_NotesState], []):
            if len(states) != len(self.notes):
                raise DamagedError(f"The journal of {journal.folder} has the notes of other sources.")
            self._set_notes(states)

    def is_current(self, store: Store) -> bool:
        stored = parse_record(store.record, _Provenance, store.folder)
        tokenizer = self._tokenizer
        before_arrow = store.notes is None  # The versions that kept no notes read no Arrow files either.
        same_files = self._inputs.match(stored.inputs, stored.hashes, before_arrow)
        if not same_files or self.data.validation not in (store.validation, stored.asked.validation):
            return False
        if isinstance(tokenizer, TokenizerConfig):
            return stored.asked.tokenizer == _fitting(tokenizer)
        # A user's own tokenizer may have changed in ways that cannot be seen from here.
        if not isinstance(tokenizer, JsonTokenizer) or store.tokenizer is None:
            return False
        return (store.tokenizer.fingerprint, store.tokenizer.conventions) == (
            tokenizer.fingerprint,
            tokenizer.conventions,
        )

    def write(self, folder: Path) -> dict[str, Any]:
        journal = Journal(folder)
        first_notes = [notes.state() for notes in self.notes]
        if journal.state:
            try:
                return self._write(journal)
            except DamagedError as error:
                log.warning("%s The unfinished token store is begun again.", error)
                journal.clear()
                self._set_notes(first_notes)
        return self._write(journal)

    def _write(self, journal: Journal) -> dict[str, Any]:
        inputs = self._inputs.fingerprint(journal.entry("hashes", dict[str, FileHash], {}))
        if (key := self._journal_key(inputs)) and key == journal.state.get("key"):
            log.info("Going on with the token store that was interrupted.")
            journal.verify()
        else:
            journal.clear()
            journal.state = {"key": key, "hashes": self._inputs.hashes_to_keep}
        try:
            tokenizer, record = self.write_splits(journal)
        except DamagedError:
            raise
        except InputError:  # What was left out so far may be the reason why nothing is left.
            log_notes([notes.summary() for notes in self.notes], self.data.source_names)
            raise
        fitted = _fitting(self._tokenizer) if isinstance(self._tokenizer, TokenizerConfig) else None
        return record | {
            "kind": self.kind,
            "inputs": inputs,
            "hashes": self._inputs.hashes_to_keep,
            "asked": {"validation": self.data.validation, "tokenizer": fitted},
            "vocab_size": tokenizer.vocab_size,
            "tokenizer": write_tokenizer(journal.folder, tokenizer),
            "notes": to_dict([notes.summary() for notes in self.notes]),
        }

    def _set_notes(self, states: Sequence[Sequence[Any]]) -> None:
        for source, state in enumerate(states):
            self.notes[source] = Notes(self.data.skip_bad_records)
            self.notes[source].add(state)

    def _journal_key(self, inputs: str) -> str | None:
        """A hash of all that the store depends on. There is none for documents or a tokenizer from Python."""
        if isinstance(tokenizer := self._tokenizer, TokenizerConfig):
            described: object = _fitting(tokenizer)
        elif isinstance(tokenizer, JsonTokenizer):
            described = [tokenizer.backend.to_str(), tokenizer.eot_id, to_dict(tokenizer.conventions)]
        else:
            return None
        order = self._inputs.hashes_in_order()
        return fingerprint([self.kind, inputs, order, self.data.validation, described]) if self.files else None


def _fitting(settings: TokenizerConfig) -> dict[str, Any]:
    """The settings that a fitted tokenizer depends on, with its template's text in place of the file's name."""
    values = to_dict(settings) | {"chat_template": read_template(settings)}
    return {name: value for name, value in values.items() if value}


def has_boundaries(store: Store, source: int, split: Split, sequences: int) -> bool:
    """Whether a split has boundaries for this many sequences. `Store.boundaries` checks what they are."""
    return store.file_size(source, split, "boundaries") == 8 * (sequences + 1) and sequences >= 0


def tokenizing_processes(tokenizer: Tokenizer, is_large: bool) -> int:
    """A user's own tokenizer stays in the user's process."""
    return count_cores() if is_large and isinstance(tokenizer, JsonTokenizer) else 1
