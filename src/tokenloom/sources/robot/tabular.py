"""Read episodes from formats of records: CSV and TSV tables, JSON, JSON Lines and bare Parquet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.compression import is_compressed
from tokenloom.sources.io.delimited import Rows, column_names, read_csv_rows, rows_to_records
from tokenloom.sources.io.fields import walk_fields
from tokenloom.sources.io.jsonfiles import read_json_values, starts_with_array
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.parquet import read_parquet_records
from tokenloom.sources.io.readers import format_suffix
from tokenloom.sources.robot.arrays import UNNAMED_KEY
from tokenloom.sources.robot.cameras.parquet_frames import ParquetColumn, ParquetFrames
from tokenloom.sources.robot.cameras.record_cameras import with_cameras
from tokenloom.sources.robot.keys import CLOCK_KEY, EPISODE_KEY, matching, normalize_key
from tokenloom.sources.robot.recording import (
    Recording,
    Recordings,
    bad_value_error,
    read_numbers,
    recording_name,
    shape_of,
    to_series,
)

Frame = dict[str, Any]

_LIST_KEYS = ("episodes", "trajectories", "demos", "frames", "steps", "trajectory", "data", "records", "rows")
_DECIMAL_POINT = re.compile(r"\s*[-+−]?\d*\.\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"\s*[-+−]?\d*,\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*")


def read_csv_recordings(
    path: Path, encoding: str | None, actions: Sequence[str], limit: int | None, notes: Notes
) -> Recordings:
    """Yield the table as one episode, or as one for each value of its episode column."""
    # Commas come last: in "0,5;1,5" they split every row just as evenly as semicolons do.
    delimiter, rows = read_csv_rows(path, encoding, (), "\t;|,")
    line, first = next(rows, (0, []))
    header = column_names([cell.lstrip("# ") for cell in first])  # numpy.savetxt writes "# x,y".
    if not _is_header(header):
        header = [f"column {i + 1}" for i in range(len(header))]
        rows = chain([(line, first)], rows)
    elif header:
        if not first[0].strip():  # pandas and R write row numbers in a first column without a name.
            header[0] = "row index" if "index" in header else "index"
        rows = _skip_units_row((row for row in rows if row[1] != first), notes)
    frames = (cells for _, cells in rows_to_records(path, line, header, islice(rows, limit), delimiter))
    for name, group in _group_by_episode(str(path), frames, notes):
        decimal_comma = _has_decimal_commas([cell for frame in group for cell in frame.values()], delimiter)
        parsed = [{key: _parse_cell(cell, decimal_comma) for key, cell in frame.items()} for frame in group]
        yield with_cameras(_from_frames(name, parsed, {}), path)


def read_json_recordings(
    path: Path, encoding: str | None, actions: Sequence[str], limit: int | None, notes: Notes
) -> Recordings:
    """Yield the episodes of an object of arrays, a list of frames, or a list of episodes of either kind."""
    values = (value for _, value in islice(read_json_values(path, encoding), limit))
    head = list(islice(values, 2))
    if len(head) == 1 and format_suffix(path) == ".json" and not starts_with_array(path, encoding):
        recordings = _read_object(str(path), head[0], {}, actions, notes)
    else:
        recordings = _read_list(str(path), chain(head, values), {}, actions, notes)
    yield from (with_cameras(recording, path) for recording in recordings)


def read_parquet_recordings(
    path: Path, encoding: str | None, actions: Sequence[str], limit: int | None, notes: Notes
) -> Recordings:
    """Yield the episodes of a Parquet file outside a LeRobot data set. Its rows are frames, or whole episodes."""
    rows = (row for _, row in islice(read_parquet_records(path, encoding, (), notes), limit))
    head = list(islice(rows, 1))
    has_episode_rows = any(_is_episode(row, actions) for row in head)
    column = cache(lambda key: ParquetColumn(path.absolute(), key, has_episode_rows))

    def embedded(rows: range, key: str, count: int) -> ParquetFrames:
        return ParquetFrames(column(key), np.array(rows), count)

    own = range(0)
    for recording in _read_list(str(path), chain(head, rows), {}, actions, notes):
        lengths = (series.shape[0] for series in recording.series.values())
        own = range(own.stop, own.stop + (1 if has_episode_rows else next(lengths, 0)))
        # Frames cannot be found again in a compressed file, or in a list of steps inside a row.
        is_direct = not is_compressed(path) and recording.is_table != has_episode_rows
        yield replace(with_cameras(recording, path, partial(embedded, own) if is_direct else None), is_corrected=True)


def _read_list(name: str, items: Iterator[Any], metadata: Frame, actions: Sequence[str], notes: Notes) -> Recordings:
    """Yield the episodes in a list. Its first item tells whether the items are frames or whole episodes."""
    head = list(islice(items, 1))
    if head and _is_episode(head[0], actions):
        for number, item in enumerate(chain(head, items)):
            yield from _read_object(f"{name}, episode {number}", item, metadata, actions, notes)
    else:
        for label, frames in _group_by_episode(name, map(_flatten, chain(head, items)), notes):
            yield _from_frames(label, frames, metadata)


def _read_object(name: str, value: Any, metadata: Frame, actions: Sequence[str], notes: Notes) -> Recordings:
    """Yield an object of arrays as one episode, or the episodes of the list that the object wraps."""
    record = _flatten(value)
    metadata = metadata | {key: item for key, item in record.items() if not isinstance(item, list)}
    if items := _wrapped_objects(value):
        for key, item in record.items():
            if isinstance(item, list) and item and item is not items:
                notes.unused_key(key, "JSON object")
        yield from _read_list(name, iter(items), metadata, actions, notes)
    else:
        series = {key: to_series(item) for key, item in record.items() if isinstance(item, list)}
        yield Recording(name, series, metadata)


def _is_episode(value: Any, actions: Sequence[str]) -> bool:
    """Tell an episode from a frame. A frame's action is a number or a vector, and an episode's a list of vectors."""
    record = _flatten(value)
    keys = [key for pattern in actions or ["action*"] for key in matching(pattern, record)]
    return bool(_wrapped_objects(value)) or any(len(shape_of(record[key])) > 1 for key in keys or record)


def _wrapped_objects(value: Any) -> list[Any]:
    """Return the list of objects that `value` is, or that it wraps under a key such as "frames"."""
    lists = [value]
    if isinstance(value, dict):
        lists = [item for key, item in value.items() if normalize_key(key) in _LIST_KEYS]
    return next((items for items in lists if isinstance(items, list) and items and isinstance(items[0], dict)), [])


def _flatten(value: Any) -> Frame:
    """Flatten an object to its leaves by dotted name. Any other value is taken as an unnamed array."""
    if not isinstance(value, dict):
        return {UNNAMED_KEY: value}
    return {key: item for key, item in walk_fields(value) if not isinstance(item, dict)}


def _group_by_episode(name: str, frames: Iterable[Frame], notes: Notes) -> Iterator[tuple[str, list[Frame]]]:
    """Group consecutive frames by their episode column, and yield the name and the frames of each group."""

    def label(frame: Frame) -> str | None:
        labels = (str(value).strip() for key, value in frame.items() if EPISODE_KEY.fullmatch(normalize_key(key)))
        return next(labels, None)

    seen: Counter[str | None] = Counter()
    for episode, group in groupby(frames, label):
        if seen and (episode in (None, "", "None") or seen.keys() & {None, ""}):
            raise InputError(f"{name}: some frames name their episode and others do not. Fill in the episode column.")
        if episode is None:
            seen[episode] += 1
            yield name, list(group)
            continue
        for part in _split_at_restarts(list(group)):
            if episode in seen:
                problem = f"the frames of episode {episode} lie apart. Sort them by episode."
                require(_is_first_frame(part[0]), f"{name}: {problem}")
                notes.warn("recording(s) reuse an episode index, and are split off where frame_index restarts.")
            seen[episode] += 1
            yield recording_name(name, episode, seen[episode]), part


def _split_at_restarts(frames: list[Frame]) -> list[list[Frame]]:
    """Split frames where `frame_index` returns to 0."""
    is_first = list(map(_is_first_frame, frames))
    restarts = [i for i in range(1, len(frames)) if is_first[i] and not is_first[i - 1]]
    return [frames[start:stop] for start, stop in pairwise([0, *restarts, len(frames)])]


def _is_first_frame(frame: Frame) -> bool:
    counters = (value for key, value in frame.items() if normalize_key(key) == "frameindex")
    return str(next(counters, None)).strip() in ("0", "0.0")


def _from_frames(name: str, frames: list[Frame], metadata: Frame) -> Recording:
    """Turn frames into one series for each key. Timestamps and frame counters must never run backwards."""
    keys = dict.fromkeys(key for frame in frames for key in frame)
    series = {key: to_series([frame.get(key) for frame in frames]) for key in keys}
    recording = Recording(name, series, metadata, is_table=True)
    for key in keys:
        if CLOCK_KEY.fullmatch(normalize_key(key)) and isinstance(frames[0].get(key), int | float):
            times = read_numbers(recording, key)[:, 0]
            if not np.isfinite(times).all():
                raise bad_value_error(recording, key, int(np.isfinite(times).argmin()), 0)
            if len(backwards := np.flatnonzero(np.diff(times) < 0)):
                advice = "Sort the frames, or add an 'episode' column if a new one starts here."
                raise InputError(f"{name}, frame {backwards[0] + 1}: {key!r} runs backwards. {advice}")
    return recording


def _is_header(cells: list[str]) -> bool:
    """Whether a row is a header. It holds no numbers, unless they count the columns from 0 or 1, as in pandas."""
    numbers = [cell for cell in cells if not isinstance(_parse_cell(cell, decimal_comma=True), str)]
    counts = [[str(start + i) for i in range(len(numbers))] for start in (0, 1)]
    return not numbers or (len(numbers) > 1 and numbers in counts)


def _skip_units_row(rows: Rows, notes: Notes) -> Rows:
    """Skip a row of units, such as "s, rad, rad", which loggers write between the header and the numbers."""
    head = list(islice(rows, 2))
    counts = [sum(not isinstance(_parse_cell(cell, decimal_comma=True), str) for cell in cells) for _, cells in head]
    if len(head) == 2 and counts[0] == 0 and counts[1] > 1:
        del head[0]
        notes.remark("row(s) without numbers under a header, such as one of units, are skipped.")
    return chain(head, rows)


def _has_decimal_commas(cells: list[str], delimiter: str) -> bool:
    """Whether "1,234" surely has a decimal comma. If not, it stays text, and is refused if its column is chosen."""
    commas = [cell for cell in cells if "," in cell and _DECIMAL_COMMA.fullmatch(cell)]
    if not commas or any(map(_DECIMAL_POINT.fullmatch, cells)):
        return False
    return delimiter == ";" or not all(map(_THOUSANDS.fullmatch, commas))


def _parse_cell(cell: str, decimal_comma: bool) -> Any:
    """Parse a cell as a number, a boolean or a vector such as "[1, 2]". Anything else stays text."""
    text = cell.strip().replace("−", "-").replace("－", "-").replace("．", ".")
    if text.startswith("[") and text.endswith("]"):
        return [_parse_cell(part, False) for part in re.split(r"\s*,\s*|\s+", text[1:-1].strip())]
    try:
        return float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(text.lower(), cell.strip())
