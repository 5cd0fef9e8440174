"""Read the records for SFT and DPO: chats, preference pairs, and the plain text that may be mixed with chats."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import Fields, as_flag, normalize_name
from tokenloom.sources.io.jsonfiles import TOO_DEEP
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import COLUMNAR_SUFFIXES, RECORD_READERS, format_suffix, record_location
from tokenloom.sources.text.columns import TEXT_COLUMNS
from tokenloom.sources.text.documents import Document, read_file_documents, take_sample, to_document
from tokenloom.sources.text.layouts import CHAT_KEYS, Columns, layout_of, to_chats
from tokenloom.sources.text.messages import Chat

# The kind of data is told from the first records of the first files, up to these limits.
_PROBED_FILES = 64
_PROBED_RECORDS = 100
_LABEL_KEYS = ("label", "ktotag", "desirable", "weight")  # Any of these may mark a whole record as not to train on.


def chat_kind(files: Sequence[Path], encoding: str | None) -> Literal["chat", "preference"] | None:
    """What the first record that is more than plain text holds, or None if there is none."""
    for path in islice((path for path in files if format_suffix(path) in RECORD_READERS), _PROBED_FILES):
        with suppress(InputError):  # Reading the data reports the error.
            for _, record in islice(_read_records(path, encoding, Notes(skip_bad_records=True)), _PROBED_RECORDS):
                if layout := layout_of(record):
                    return layout
    return None


def read_chats(
    path: Path, encoding: str | None, columns: Columns, pairs: bool, notes: Notes, keep_undesirable: bool = False
) -> Iterator[tuple[str, list[Chat] | Document]]:
    """Yield each record's location, and its chat or its plain text. With `pairs`, it has two: chosen, then rejected."""
    if format_suffix(path) not in RECORD_READERS:
        require(not pairs, f"{path} is plain text, among preference pairs. Give only those, such as with a glob.")
        yield from ((str(path), document) for document in read_file_documents(path, None, encoding, [], notes))
        return
    records = _read_records(path, encoding, notes, columns)
    sample = take_sample(records)
    labels = None if pairs or keep_undesirable else _yes_or_no_keys([record for _, record in sample])
    for number, record in chain(sample, records):
        location = record_location(path, number)
        try:
            item = _convert(record, columns, labels, pairs, notes)
        except InputError as error:
            notes.reject(InputError(f"{location}: {error}"))
        except RecursionError:  # A record that was just shallow enough to parse can be too deep to serialize.
            notes.reject(InputError(f"{location}: {TOO_DEEP}"))
        else:
            if item:
                yield location, item


def _read_records(
    path: Path, encoding: str | None, notes: Notes, columns: Columns | None = None
) -> Iterator[tuple[int, Any]]:
    named = {normalize_name(column) for column in vars(columns or Columns()).values() if column}
    # A table of columns is read whole, so that a layout can use any of them.
    names = () if format_suffix(path) in COLUMNAR_SUFFIXES else CHAT_KEYS | TEXT_COLUMNS | named
    return RECORD_READERS[format_suffix(path)](path, encoding, names, notes)


def _yes_or_no_keys(sample: list[Any]) -> set[str]:
    """The label keys whose values all mean yes or no. Among classes such as 0, 1 and 2, a 0 marks nothing."""
    records = [Fields(record) for record in sample if isinstance(record, dict)]
    values = {key: [each.peek(key) for each in records if each.peek(key) not in (None, "")] for key in _LABEL_KEYS}
    return {key for key in _LABEL_KEYS if all(_as_label(value) is not None for value in values[key])}


def _as_label(value: Any) -> bool | None:
    return False if value in (-1, "-1") else as_flag(value)


def _is_undesirable(fields: Fields, yes_or_no_keys: set[str], notes: Notes) -> bool:
    """Whether a label marks the record as not to train on. A false, or a weight of 0, always does."""
    for key in _LABEL_KEYS:
        value = fields.peek(key)
        if value is None or (label := _as_label(value)) is None:
            continue
        if key in yes_or_no_keys or key == "weight" or str(value).strip().lower() in ("true", "false"):
            fields.take(key)
            if not label:
                notes.warn(
                    f"record(s) are marked as undesirable by their {key!r}, and are left out. "
                    "If it means something else, --data.keep-undesirable keeps them."
                )
                return True
    return False


def _convert(
    record: Any, columns: Columns, yes_or_no_keys: set[str] | None, pairs: bool, notes: Notes
) -> list[Chat] | Document | None:
    """A record's chats or its plain text, or None if it is left out. Without `yes_or_no_keys`, no label counts."""
    if isinstance(record, str) and not pairs:
        return to_document(record, notes)
    require(isinstance(record, dict), "expected an object with messages, or with a prompt and an answer.")
    fields = Fields(record)
    is_named = columns.prompt and normalize_name(columns.prompt.partition(".")[0]) in fields
    item: list[Chat] | Document | None
    if not (pairs or is_named) and fields.has_any(TEXT_COLUMNS) and not _has_layout(record):
        item = to_document(fields.take(*sorted(TEXT_COLUMNS, reverse=True)), notes)
    else:
        item = to_chats(record, fields, columns, pairs, notes)  # This takes a label that is the answer.
        if yes_or_no_keys is not None and _is_undesirable(fields, yes_or_no_keys, notes):
            return None
    fields.report_unused(notes)
    return item


def _has_layout(record: dict[str, Any]) -> bool:
    """A table of chats and texts together has every column in every row, so blank cells do not count."""
    return layout_of({key: value for key, value in record.items() if value not in (None, "")}) is not None
