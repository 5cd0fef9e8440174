"""Episodes in text: CSV and TSV tables, JSON and JSON Lines."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.jsonfiles import read_values, starts_array
from tokenloom.sources.io.tables import Rows, column_names, name_cells, read_rows
from tokenloom.sources.robot.arrays import BARE
from tokenloom.sources.robot.keys import CLOCK, EPISODE, matching, plain
from tokenloom.sources.robot.recording import Recording, bad_value, listed, read_numbers, shape_of
from tokenloom.sources.text.columns import fields
from tokenloom.sources.text.documents import format_suffix

logger = logging.getLogger(__name__)

Frame = dict[str, Any]

_COLLECTIONS = ("episodes", "trajectories", "demos", "frames", "steps", "trajectory", "data", "records", "rows")
_POINT = re.compile(r"\s*[-+−]?\d*\.\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_COMMA = re.compile(r"\s*[-+−]?\d*,\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*")


def read_csv(path: Path, encoding: str | None, actions: Sequence[str], limit: int | None) -> Iterator[Recording]:
    """One episode, or one for each value of an episode column."""
    # Commas come last: in "0,5;1,5" they split every row just as evenly as semicolons do.
    delimiter, rows = read_rows(path, encoding, (), "\t;|,")
    line, first = next(rows, (0, []))
    header = column_names([cell.lstrip("# ") for cell in first])  # numpy.savetxt writes "# x,y"
    if not _is_header(header):
        header, rows = column_names([f"column {i + 1}" for i in range(len(header))]), chain([(line, first)], rows)
    elif header:
        if not first[0].strip():  # the row numbers that pandas and R write
            header[0] = "row index" if "index" in header else "index"
        rows = _without_units(path, (row for row in rows if row[1] != first))
    frames = (cells for _, cells in name_cells(path, line, header, islice(rows, limit), delimiter))
    for name, group in _by_episode(str(path), frames):
        comma = _has_decimal_commas([cell for frame in group for cell in frame.values()], delimiter)
        yield _table(name, [{key: _parse(cell, comma) for key, cell in frame.items()} for frame in group], {})


def read_json(path: Path, encoding: str | None, actions: Sequence[str], limit: int | None) -> Iterator[Recording]:
    """An object of arrays, a list of frames, or a list of episodes of either kind."""
    values = (value for _, value in islice(read_values(path, encoding), limit))
    head = list(islice(values, 2))
    if len(head) == 1 and format_suffix(path) == ".json" and not starts_array(path, encoding):
        yield from _episode(str(path), head[0], {}, actions)
    else:
        yield from _collection(str(path), chain(head, values), {}, actions)


def _collection(name: str, items: Iterator[Any], facts: Frame, actions: Sequence[str]) -> Iterator[Recording]:
    """The episodes in `items`, which are frames or episodes, going by the first."""
    for first in items:
        items = chain([first], items)
        if _is_episode(first, actions):
            for number, item in enumerate(items):
                yield from _episode(f"{name}, episode {number}", item, facts, actions)
        else:
            yield from (_table(label, group, facts) for label, group in _by_episode(name, map(_flat, items)))


def _episode(name: str, value: Any, facts: Frame, actions: Sequence[str]) -> Iterator[Recording]:
    record = _flat(value)
    facts = facts | {key: item for key, item in record.items() if not isinstance(item, list)}
    if items := _items(value):
        yield from _collection(name, iter(items), facts, actions)
    else:
        yield Recording(name, {key: listed(item) for key, item in record.items() if isinstance(item, list)}, facts)


def _is_episode(value: Any, actions: Sequence[str]) -> bool:
    """A frame's action is a number or a vector; an episode's is a list of vectors."""
    record = _flat(value)
    keys = [key for pattern in actions or ["action*"] for key in matching(pattern, record)]
    return bool(_items(value)) or any(len(shape_of(record[key])) > 1 for key in keys or record)


def _items(value: Any) -> list[Any]:
    """The objects that `value` is a list of, or wraps under a name such as "frames"."""
    lists = [item for key, item in value.items() if plain(key) in _COLLECTIONS] if isinstance(value, dict) else [value]
    return next((items for items in lists if isinstance(items, list) and items and isinstance(items[0], dict)), [])


def _flat(value: Any) -> Frame:
    """The leaves of an object by dotted name. Anything else is a bare array."""
    if not isinstance(value, dict):
        return {BARE: value}
    return {key: item for key, item in fields(value) if not isinstance(item, dict)}


def _by_episode(name: str, frames: Iterable[Frame]) -> Iterator[tuple[str, list[Frame]]]:
    """Runs of frames with one value in their episode column, each after its name."""

    def label(frame: Frame) -> str | None:
        return next((str(value).strip() for key, value in frame.items() if EPISODE.fullmatch(plain(key))), None)

    seen: set[str | None] = set()
    for episode, group in groupby(frames, label):
        if seen and (episode in (None, "", "None") or seen & {None, ""}):
            raise InputError(f"{name}: some frames name their episode and others do not. Fill in the episode column.")
        require(episode not in seen, f"{name}: the frames of episode {episode} lie apart. Sort them by episode.")
        seen.add(episode)
        yield name if episode is None else f"{name}, episode {episode}", list(group)


def _table(name: str, frames: list[Frame], facts: Frame) -> Recording:
    """Frames as columns. Their clock, if they have one, must never run backwards."""
    keys = dict.fromkeys(key for frame in frames for key in frame)
    series = {key: listed([frame.get(key) for frame in frames]) for key in keys}
    recording = Recording(name, series, facts, is_table=True)
    for key in keys:
        if CLOCK.fullmatch(plain(key)) and isinstance(frames[0].get(key), int | float):
            times = read_numbers(recording, key)[:, 0]
            if not np.isfinite(times).all():
                raise bad_value(recording, key, int(np.isfinite(times).argmin()), 0)
            if len(back := np.flatnonzero(np.diff(times) < 0)):
                advice = "Sort the frames, or add an 'episode' column if a new one starts here."
                raise InputError(f"{name}, frame {back[0] + 1}: {key!r} runs backwards. {advice}")
    return recording


def _is_header(cells: list[str]) -> bool:
    """Names hold no numbers, unless those count the columns from 0 or 1, as pandas does."""
    numbers = [cell for cell in cells if not isinstance(_parse(cell, comma=True), str)]
    counts = [[str(start + i) for i in range(len(numbers))] for start in (0, 1)]
    return not numbers or (len(numbers) > 1 and numbers in counts)


def _without_units(path: Path, rows: Rows) -> Rows:
    """Loggers put a row such as "s, rad, rad" between the names and the numbers."""
    head = list(islice(rows, 2))
    counts = [sum(not isinstance(_parse(cell, comma=True), str) for cell in cells) for _, cells in head]
    if len(head) == 2 and counts[0] == 0 and counts[1] > 1:
        logger.info("%s, line %d: skipped a row without numbers, such as one of units.", path, head.pop(0)[0])
    return chain(head, rows)


def _has_decimal_commas(cells: list[str], delimiter: str) -> bool:
    """Whether "1,234" is surely a fraction. Otherwise it stays text, and is refused if it is read."""
    commas = [cell for cell in cells if "," in cell and _COMMA.fullmatch(cell)]
    if not commas or any(map(_POINT.fullmatch, cells)):
        return False
    return delimiter == ";" or not all(map(_THOUSANDS.fullmatch, commas))


def _parse(cell: str, comma: bool) -> Any:
    """A cell as a number or a vector such as "[1, 2]", or else as it is."""
    text = cell.strip().replace("−", "-").replace("－", "-").replace("．", ".")
    if text.startswith("[") and text.endswith("]"):
        return [_parse(part, False) for part in re.split(r"\s*,\s*|\s+", text[1:-1].strip())]
    try:
        return float(text.replace(",", ".") if comma else text)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(text.lower(), cell.strip())
