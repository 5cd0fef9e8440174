"""Read pretraining documents: a plain text file is one document, and so is each record of any other format."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.io.fields import Records, clean_text, is_message, normalize_name, walk_fields
from tokenloom.sources.io.jsonfiles import TOO_DEEP
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import RECORD_READERS, format_suffix, record_location
from tokenloom.sources.io.streams import MAX_RECORD_CHARS, TOO_LONG, read_text
from tokenloom.sources.text.columns import TEXT_COLUMNS, as_text, choose_column, get_column

log = logging.getLogger(__name__)

# The text column is detected from the first records of each file, up to these limits.
_SAMPLE_RECORDS = 1000
_SAMPLE_CHARS = 4_000_000
_BLANK = "empty or null text(s) are skipped."


@dataclass(frozen=True)
class Document:
    """A text that is streamed in arbitrary pieces. Consume them once, before asking for the next document."""

    pieces: Iterable[str]


def read_file_documents(
    path: Path, column: str | None, encoding: str | None, chosen: list[str], notes: Notes
) -> Iterator[Document]:
    """`chosen` holds the columns that were detected in earlier files. One that is detected here is added."""
    try:
        if format_suffix(path) in RECORD_READERS:
            yield from _record_documents(path, column, encoding, chosen, notes)
        elif document := _plain_text_document(path, encoding):
            yield document
        else:
            notes.remark(_BLANK)
    except RecursionError:  # A record that was just shallow enough to parse can be too deep to search.
        raise InputError(f"{path}: {TOO_DEEP}") from None


def to_document(value: Any, notes: Notes) -> Document | None:
    """The document of a record's text, or None if that is blank. The caller adds the file and the line to an error."""
    text = value if isinstance(value, str) else as_text(value)
    if text is None:
        chat = isinstance(value, list) and is_message(value[0])
        kind = "chat records (lists of objects)" if chat else repr(value)[:60]
        raise InputError(f"expected text, found {kind}. Make it a string, or change --data.column.")
    require(len(text) <= MAX_RECORD_CHARS, TOO_LONG)
    if not text or text.isspace():
        notes.remark(_BLANK)
        return None
    return Document((clean_text(text),))


def take_sample(records: Records) -> list[tuple[int, Any]]:
    sample, size = [], 0
    for record in records:
        sample.append(record)
        size += len(repr(record))
        if len(sample) == _SAMPLE_RECORDS or size > _SAMPLE_CHARS:
            break
    return sample


def _plain_text_document(path: Path, encoding: str | None) -> Document | None:
    """Return a plain text file as one document, or None if it is blank."""
    pieces = read_text(path, encoding)
    first = next(pieces, "")
    # Looking ahead with a second reader keeps memory bounded, however much white space comes first.
    if not first.strip() and all(piece.isspace() for piece in read_text(path, encoding)):
        return None
    return Document(chain([first], pieces))


def _record_documents(
    path: Path, column: str | None, encoding: str | None, chosen: list[str], notes: Notes
) -> Iterator[Document]:
    reader = RECORD_READERS[format_suffix(path)]
    records = reader(path, encoding, {normalize_name(column)} if column else TEXT_COLUMNS, notes)
    if not column:
        sample = take_sample(records)
        records = chain(sample, records)
        if objects := [record for _, record in sample if isinstance(record, dict)]:
            column = choose_column(path, objects, chosen)
            if column not in chosen:
                chosen.append(column)
                log.info("Reading the text from column %r of %s; --data.column changes it.", column, path)
    for number, record in records:
        try:
            value = _take_text(record, column or "text", notes) if isinstance(record, dict) else record
            document = to_document(value, notes)
        except InputError as error:
            notes.reject(InputError(f"{record_location(path, number)}: {error}"))
            continue
        if document:
            yield document


def _take_text(record: dict[str, Any], column: str, notes: Notes) -> Any:
    """The value of the text column. The record's other fields are counted as unused."""
    try:
        value = get_column(record, column)
    except KeyError:
        names = [name for name, _ in walk_fields(record)][:30]
        hint = f" {suggest(column, names)}" if names else ""
        raise InputError(f"there is no column {column!r}. Add it, or change --data.column.{hint}") from None
    is_nested = "." in column and column not in record
    for name, other in walk_fields(record) if is_nested else record.items():
        if other is not value and other not in (None, "") and not (is_nested and isinstance(other, dict)):
            notes.unused_key(name)
    return value
