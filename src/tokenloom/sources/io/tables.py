"""Delimited tables as spreadsheets save them: find the delimiter and the header, then stream the rows."""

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
from tokenloom.sources.io.decoding import MAX_RECORD_CHARS, TOO_LONG, line_error, read_lines
from tokenloom.sources.text.columns import fold

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[int, list[str]]]

SAMPLE_LINES = 200
# A number, a sentence or a long cell is data, not the name of a column.
_DATA = re.compile(r".{80,}|[-+]?[\d.,]+|.* .*[.!]|.*[。！]", re.DOTALL)


def read_table(
    path: Path, encoding: str | None = None, names: Collection[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, as (its first line, cells by column name).

    `names` are folded column names that the caller expects: a row that holds one is surely the header.
    """
    delimiter, rows = read_rows(path, encoding, names, "\t,;|" if ".tsv" in path.name.lower() else ",\t;|")
    line, first = next(rows, (0, []))
    header = column_names(first)
    if not _has_name(header, names) and any(map(_DATA.fullmatch, header)):
        problem = "this looks like data, not a header. Add a line of column names, or set --data.column."
        raise line_error(path, line, problem)
    # Joined exports repeat their header.
    yield from name_cells(path, line, header, (row for row in rows if row[1] != first or len(header) == 1), delimiter)


def read_rows(path: Path, encoding: str | None, names: Collection[str], delimiters: str) -> tuple[str, Rows]:
    """The first of the `delimiters` that fit best, and the rows from the header on, each after its line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = read_lines(path, encoding)
    sample: list[str] = []
    for text in islice(lines, SAMPLE_LINES):
        sample.append(text)
        if sum(map(len, sample)) > MAX_RECORD_CHARS:
            break
    if sample and (declared := re.match(r'"?sep=(.)', sample[0], re.IGNORECASE)):
        delimiters, sample[0] = declared[1], ""
    layouts = [_layout(path, sample, delimiter, names) for delimiter in delimiters]
    _, titles, dialect = max(layouts, key=lambda layout: layout[0])

    rows = _rows(path, chain(sample, lines), dialect)
    for line, cells in islice(rows, titles):
        logger.info("%s, line %d: skipped %r above the header.", path, line, cells[0][:40])
    return dialect["delimiter"], rows


def column_names(cells: list[str]) -> list[str]:
    """The names in a header row. A blank one is named by its place."""
    return [cell.strip() or f"column {i + 1}" for i, cell in enumerate(cells[: _width(cells)])]


def name_cells(
    path: Path, line: int, header: list[str], rows: Rows, delimiter: str
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells by the names in `header`, which is on `line`. A row of another width is refused."""
    if repeated := [name for name, count in Counter(header).items() if count > 1]:
        raise line_error(path, line, f"two columns are named {repeated[0]!r}. Rename one.")
    for line, cells in rows:
        if not _width(cells) <= len(header) <= len(cells):
            problem = f"expected {len(header)} fields, found {len(cells)}. Add the missing fields, "
            raise line_error(path, line, f"{problem}or quote those that hold {delimiter!r}.")
        yield line, dict(zip(header, cells, strict=False))


def _layout(
    path: Path, sample: list[str], delimiter: str, names: Collection[str]
) -> tuple[tuple[bool, float, int], int, dict[str, Any]]:
    """Try a delimiter: how well it fits, how many rows lie above the header, and the `csv` options."""
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    if delimiter == "\t" and _has_bare_quotes(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = []
    with suppress(InputError):  # the real pass reports it
        for _, cells in _rows(path, sample, dialect | {"strict": False}):
            rows.append(cells)
    if not rows:
        return (False, 0, 0), 0, dialect
    usual = max(multimode(map(_width, rows)))
    titles = next(i for i, cells in enumerate(rows) if _width(cells) >= usual or _has_name(cells, names))
    if titles and not _has_name(rows[titles], names) and any(map(_DATA.fullmatch, rows[titles])):
        titles = 0  # no header follows, so the short first row was the header
    header, width = rows[titles], _width(rows[titles])
    dialect["skipinitialspace"] = width > 1 and header[0][:1] != " " and {c[:1] for c in header[1:]} == {" "}
    fit = sum(_width(cells) <= width <= len(cells) for cells in rows) / len(rows)
    return (width > 1, fit, -titles), titles, dialect


def _has_bare_quotes(sample: list[str]) -> bool:
    """Many TSV writers never quote. A field like `"Stop," he said` gives them away."""
    text = "\n".join(sample)
    return '""' not in text and bool(re.search(r'(?m)(?:^|\t)"[^"\t\n]+"[^\t\n]', text))


def _rows(path: Path, lines: Iterable[str], dialect: dict[str, Any]) -> Rows:
    line, size = 1, 0

    def ended() -> Iterator[str]:
        nonlocal size
        for text in lines:
            size += len(text)  # Quoted line ends let a row go on without limit.
            if size > MAX_RECORD_CHARS:
                raise line_error(path, line, TOO_LONG)
            yield text + "\n"

    reader = csv.reader(ended(), **dialect)
    try:
        for cells in reader:
            if _width(cells):
                yield line, cells
            line, size = reader.line_num + 1, 0
    except csv.Error as error:
        problem = 'a quote is unclosed or misplaced. Close it, and write a quote inside a field as "".'
        raise line_error(path, line, TOO_LONG if "limit" in str(error) else problem) from None


def _width(cells: list[str]) -> int:
    """The number of cells, less the blank ones that spreadsheets pad a row with."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _has_name(cells: list[str], names: Collection[str]) -> bool:
    return any(fold(cell) in names for cell in cells)
