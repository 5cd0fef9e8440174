"""Read CSV and TSV files as spreadsheets save them: detect the delimiter and the header, then stream the rows.

Python's `csv` module splits the rows. This module adds the leniency that `csv.Sniffer` lacks: title rows above the
header, blank padding, repeated headers, Excel's `sep=` line, and TSV without quoting.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from statistics import multimode
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.fields import Records, normalize_name
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.streams import MAX_RECORD_CHARS, TOO_LONG, line_error, read_lines

log = logging.getLogger(__name__)

Rows = Iterator[tuple[int, list[str]]]  # Each row is the number of its first line, and its cells.

_SAMPLE_LINES = 200
# A number, a sentence or a long cell is data, not the name of a column.
_DATA_CELL = re.compile(r".{80,}|[-+]?[\d.,]+|.* .*[.!]|.*[。！]", re.DOTALL)


def read_csv_records(path: Path, encoding: str | None, names: Collection[str], notes: Notes) -> Records:
    """Yield each row that is not blank, as the number of its first line and its cells by column name.

    `names` are the normalized column names that the caller expects. A row that holds one is the header.
    """
    delimiter, rows = read_csv_rows(path, encoding, names, "\t,;|" if ".tsv" in path.name.lower() else ",\t;|")
    line, first = next(rows, (0, []))
    header = column_names(first)
    if not _has_name(header, names) and any(map(_DATA_CELL.fullmatch, header)):
        problem = "this looks like data, not a header. Add a line of column names, or set --data.column."
        raise line_error(path, line, problem)
    if len(header) > 1:  # Concatenated exports repeat their header. With one column, that could be real text.
        rows = (row for row in rows if row[1] != first)
    yield from rows_to_records(path, line, header, rows, delimiter, notes)


def read_csv_rows(path: Path, encoding: str | None, names: Collection[str], delimiters: str) -> tuple[str, Rows]:
    """Return the delimiter that fits best, and the rows from the header on. A tie goes to the earlier delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = read_lines(path, encoding)
    sample: list[str] = []
    for text in islice(lines, _SAMPLE_LINES):
        sample.append(text)
        if sum(map(len, sample)) > MAX_RECORD_CHARS:
            break
    if sample and (declared := re.match(r'"?sep=(.)', sample[0], re.IGNORECASE)):
        delimiters, sample[0] = declared[1], ""
    trials = [_try_delimiter(path, sample, delimiter, names) for delimiter in delimiters]
    _, title_rows, dialect = max(trials, key=lambda trial: trial[0])

    rows = _split_rows(path, chain(sample, lines), dialect)
    for line, cells in islice(rows, title_rows):
        log.info("%s, line %d: skipped %r above the header.", path, line, cells[0][:40])
    return dialect["delimiter"], rows


def column_names(cells: list[str]) -> list[str]:
    """Return the column names in a header row. A blank one is named after its position."""
    return [cell.strip() or f"column {i + 1}" for i, cell in enumerate(cells[: _width(cells)])]


def rows_to_records(
    path: Path, line: int, header: list[str], rows: Rows, delimiter: str, notes: Notes | None = None
) -> Records:
    """Pair each row's cells with the names in `header`, which is on `line`. A row of another width is refused."""
    if repeated := [name for name, count in Counter(header).items() if count > 1]:
        raise line_error(path, line, f"two columns are named {repeated[0]!r}. Rename one.")
    for line, cells in rows:
        if _width(cells) <= len(header) <= len(cells):
            yield line, dict(zip(header, cells, strict=False))
            continue
        problem = f"expected {len(header)} fields, found {len(cells)}. Add the missing fields, "
        error = line_error(path, line, f"{problem}or quote those that hold {delimiter!r}.")
        if notes is None:
            raise error
        notes.reject(error)


def _try_delimiter(
    path: Path, sample: list[str], delimiter: str, names: Collection[str]
) -> tuple[tuple[bool, float, int], int, dict[str, Any]]:
    """Parse the sample with one delimiter. Return a score, the number of title rows, and the `csv` dialect.

    Scores are compared in order: several columns, the share of rows that fit the header, and few title rows.
    """
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    if delimiter == "\t" and _has_bare_quotes(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = []
    with suppress(InputError):  # Reading the whole file reports the error.
        for _, cells in _split_rows(path, sample, dialect | {"strict": False}):
            rows.append(cells)
    if not rows:
        return (False, 0, 0), 0, dialect
    common_width = max(multimode(map(_width, rows)))
    title_rows = next(i for i, cells in enumerate(rows) if _width(cells) >= common_width or _has_name(cells, names))
    if title_rows and not _has_name(rows[title_rows], names) and any(map(_DATA_CELL.fullmatch, rows[title_rows])):
        title_rows = 0  # No header follows, so the short first row was the header.
    header, width = rows[title_rows], _width(rows[title_rows])
    # In a header such as "id, text", the space belongs to the delimiter.
    dialect["skipinitialspace"] = width > 1 and header[0][:1] != " " and {c[:1] for c in header[1:]} == {" "}
    fit = sum(_width(cells) <= width <= len(cells) for cells in rows) / len(rows)
    return (width > 1, fit, -title_rows), title_rows, dialect


def _has_bare_quotes(sample: list[str]) -> bool:
    """Whether a TSV file was written without quoting. A field such as `"Stop," he said` shows that it was."""
    text = "\n".join(sample)
    return '""' not in text and bool(re.search(r'(?m)(?:^|\t)"[^"\t\n]+"[^\t\n]', text))


def _split_rows(path: Path, lines: Iterable[str], dialect: dict[str, Any]) -> Rows:
    """Split lines into rows and skip the blank ones. A quoting error or an overlong row names its first line."""
    line, size = 1, 0
    row_lines: list[str] = []

    def terminated_lines() -> Iterator[str]:
        nonlocal size
        for text in lines:
            size += len(text)  # A quoted field can span any number of lines, so the limit applies to their sum.
            if size > MAX_RECORD_CHARS:
                raise line_error(path, line, TOO_LONG)
            row_lines.append(text)
            yield text + "\n"

    reader = csv.reader(terminated_lines(), **dialect)
    try:
        for cells in reader:
            if len(row_lines) > 1 and dialect["strict"]:
                _check_for_stray_quote(path, line, row_lines, cells, dialect["delimiter"])
            if _width(cells):
                yield line, cells
            line, size = reader.line_num + 1, 0
            row_lines.clear()
    except csv.Error as error:
        problem = 'a quote is unclosed or misplaced. Close it, and write a quote inside a field as "".'
        raise line_error(path, line, TOO_LONG if "limit" in str(error) else problem) from None


def _check_for_stray_quote(path: Path, line: int, lines: list[str], cells: list[str], delimiter: str) -> None:
    """A quoted field whose every line looks like a row may be rows, between two quotes that belong to the text.

    Tabs are rare in text, so that is refused. Prose is full of commas, so there it takes numbers in the other cells,
    such as ids, to earn a warning.
    """
    rows = [text.split(delimiter) for text in lines if text.strip()]
    if len(cells) < 2 or any(len(row) != len(cells) or not row[0].strip() for row in rows):
        return
    problem = (
        'a quote opens a field, and takes in the rows below it. If the quote is text, write the field as """like '
        'this", with the quote doubled. If the field is right, save the file as JSON Lines.'
    )
    if delimiter == "\t":
        raise line_error(path, line, problem)
    others = [column for column, cell in enumerate(cells) if "\n" not in cell]
    if any(all(re.search(r"\d", row[column]) for row in rows) for column in others):
        log.warning("%s", line_error(path, line, problem))


def _width(cells: list[str]) -> int:
    """Count the cells of a row, without the blank ones that spreadsheets pad it with."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _has_name(cells: list[str], names: Collection[str]) -> bool:
    return any(normalize_name(cell) in names for cell in cells)
