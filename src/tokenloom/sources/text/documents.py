"""Read pretraining documents: a plain text file is one document, and so is each record of any other format."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.io.fields import Records, clean_text, is_message, normalize_name, walk_fields
from tokenloom.sources.io.jsonfiles import TOO_DEEP
from tokenloom.sources.io.readers import RECORD_READERS, format_suffix, record_location
from tokenloom.sources.io.streams import MAX_RECORD_CHARS, TOO_LONG, read_text
from tokenloom.sources.text.columns import TEXT_COLUMNS, as_text, choose_column, get_column

log = logging.getLogger(__name__)

# The text column is detected from the first records of each file, up to these limits.
SAMPLE_RECORDS = 1000
SAMPLE_CHARS = 4_000_000


@dataclass(frozen=True)
class Document:
    """A text that is streamed in arbitrary pieces. Consume them once, before asking for the next document."""

    pieces: Iterable[str]


def read_documents(
    files: Sequence[Path], *, column: str | None = None, encoding: str | None = None
) -> Iterator[Document]:
    """Stream the documents of `files` in order, with `\\n` line ends. Blank ones are skipped.

    `column` and `encoding` are detected unless given. Raises `InputError` on reaching a broken file or
    record, and at the end if there was no text at all.
    """
    chosen: list[str] = []
    found = blank = 0
    for path in files:
        if format_suffix(path) in RECORD_READERS:
            documents = _record_documents(path, column, encoding, chosen)
        else:
            documents = iter([_plain_text_document(path, encoding)])
        try:
            for document in documents:
                if document is None:
                    blank += 1
                else:
                    found += 1
                    yield document
        except RecursionError:  # A record that was just shallow enough to parse can be too deep to search.
            raise InputError(f"{path}: {TOO_DEEP}") from None
    where = files[0] if len(files) == 1 else f"any of the {len(files)} files"
    require(found, f"There is no text in {where}: it is empty. Check --data.path and --data.column.")
    if blank:
        log.info("Skipped %d empty or null text(s).", blank)


def _plain_text_document(path: Path, encoding: str | None) -> Document | None:
    """Return a plain text file as one document, or None if it is blank."""
    pieces = read_text(path, encoding)
    first = next(pieces, "")
    # Looking ahead with a second reader keeps memory bounded, however much white space comes first.
    if not first.strip() and all(piece.isspace() for piece in read_text(path, encoding)):
        return None
    return Document(chain([first], pieces))


def _record_documents(
    path: Path, column: str | None, encoding: str | None, chosen: list[str]
) -> Iterator[Document | None]:
    """Yield a document for each record, or None for a blank one. A newly detected column is added to `chosen`."""
    reader = RECORD_READERS[format_suffix(path)]
    records = reader(path, encoding, {normalize_name(column)} if column else TEXT_COLUMNS)
    if not column:
        sample = _take_sample(records)
        records = chain(sample, records)
        if objects := [record for _, record in sample if isinstance(record, dict)]:
            column = choose_column(path, objects, chosen)
            if column not in chosen:
                chosen.append(column)
                log.info("Reading the text from column %r of %s; --data.column changes it.", column, path)
    for number, record in records:
        try:
            text = _record_text(record, column or "text")
        except InputError as error:
            raise InputError(f"{record_location(path, number)}: {error}") from None
        yield Document((text,)) if text and not text.isspace() else None


def _take_sample(records: Records) -> list[tuple[int, Any]]:
    sample, size = [], 0
    for record in records:
        sample.append(record)
        size += len(repr(record))
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARS:
            break
    return sample


def _record_text(record: Any, column: str) -> str:
    """Return the text of one record. The caller adds the file and the line to any error."""
    try:
        value = get_column(record, column) if isinstance(record, dict) else record
    except KeyError:
        names = [name for name, _ in walk_fields(record)][:30]
        hint = f" {suggest(column, names)}" if names else ""
        raise InputError(f"there is no column {column!r}. Add it, or change --data.column.{hint}") from None
    text = value if isinstance(value, str) else as_text(value)
    if text is None:
        chat = isinstance(value, list) and is_message(value[0])
        kind = "chat records (lists of objects)" if chat else repr(value)[:60]
        raise InputError(f"expected text, found {kind}. Make it a string, or change --data.column.")
    require(len(text) <= MAX_RECORD_CHARS, TOO_LONG)
    return clean_text(text)
