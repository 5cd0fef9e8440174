"""Files to documents: one for a text file, and one for each record of any other format."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.io.decoding import MAX_RECORD_CHARS, TOO_LONG, read_text
from tokenloom.sources.io.jsonfiles import TOO_DEEP, read_json, read_json_lines
from tokenloom.sources.io.parquet import read_parquet
from tokenloom.sources.io.tables import read_table
from tokenloom.sources.text.columns import USUAL_NAMES, as_text, choose_column, fields, fold, is_turn, look_up

logger = logging.getLogger(__name__)

SAMPLE_RECORDS = 1000
SAMPLE_CHARS = 4_000_000

Records = Iterator[tuple[int, Any]]
# A reader maps (path, encoding, expected column names) to records, each after its line or row.
READERS: dict[str, Callable[[Path, str | None, Collection[str]], Records]] = {
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
}
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")


@dataclass(frozen=True)
class Document:
    """A text in pieces, to be consumed once, before the next document. The cuts carry no meaning."""

    pieces: Iterable[str]


def format_suffix(path: Path) -> str:
    """The suffix that tells a file's format: `.csv` for `Poems.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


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
        if format_suffix(path) in READERS:
            documents = _record_documents(path, column, encoding, chosen)
        else:
            documents = iter([_text_document(path, encoding)])
        try:
            for document in documents:
                if document is None:
                    blank += 1
                else:
                    found += 1
                    yield document
        except RecursionError:  # a record that only just parsed can still be too deep to search
            raise InputError(f"{path}: {TOO_DEEP}") from None
    where = files[0] if len(files) == 1 else f"any of the {len(files)} files"
    require(found, f"There is no text in {where}: it is empty. Check --data.path and --data.column.")
    if blank:
        logger.info("Skipped %d empty or null text(s).", blank)


def _text_document(path: Path, encoding: str | None) -> Document | None:

    pieces = read_text(path, encoding)
    first = next(pieces, "")
    # Looking ahead with a second reader keeps memory bounded, however much white space comes first.
    if not first.strip() and all(piece.isspace() for piece in read_text(path, encoding)):
        return None
    return Document(chain([first], pieces))


def _record_documents(
    path: Path, column: str | None, encoding: str | None, chosen: list[str]
) -> Iterator[Document | None]:
    """A document for each record, or None for a blank one. Adds a newly detected column to `chosen`."""
    reader = READERS[format_suffix(path)]
    records = reader(path, encoding, {fold(column)} if column else USUAL_NAMES)
    if not column:
        sample = _sample(records)
        records = chain(sample, records)
        if objects := [record for _, record in sample if isinstance(record, dict)]:
            column = choose_column(path, objects, chosen)
            if column not in chosen:
                chosen.append(column)
                logger.info("Reading the text from column %r of %s; --data.column changes it.", column, path)
    for number, record in records:
        try:
            text = _text(record, column or "text")
        except InputError as error:
            unit = "row" if reader is read_parquet else "line"
            raise InputError(f"{path}, {unit} {number}: {error}") from None
        yield Document((text,)) if text and not text.isspace() else None


def _sample(records: Records) -> list[tuple[int, Any]]:
    sample, size = [], 0
    for record in records:
        sample.append(record)
        size += len(repr(record))
        if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARS:
            break
    return sample


def _text(record: Any, column: str) -> str:
    """The text of one record. The caller adds the file and the line to any error."""
    try:
        value = look_up(record, column) if isinstance(record, dict) else record
    except KeyError:
        names = [name for name, _ in fields(record)][:30]
        hint = f" {suggest(column, names)}" if names else ""
        raise InputError(f"there is no column {column!r}. Add it, or change --data.column.{hint}") from None
    text = value if isinstance(value, str) else as_text(value)
    if text is None:
        chat = isinstance(value, list) and is_turn(value[0])
        kind = "chat records (lists of objects)" if chat else repr(value)[:60]
        raise InputError(f"expected text, found {kind}. Make it a string, or change --data.column.")
    require(len(text) <= MAX_RECORD_CHARS, TOO_LONG)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise InputError(f"{half} is a lone surrogate, half of a character. Remove it.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
