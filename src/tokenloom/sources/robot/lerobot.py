"""Read LeRobot data sets v2.0, v2.1 and v3.0 one column at a time, without the `lerobot` package."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import require
from tokenloom.sources.io.fields import normalize_name
from tokenloom.sources.io.jsonfiles import read_json_values
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.parquet import check_parquet_size, read_parquet_records
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot.cameras.lerobot_cameras import LeRobotCameras, Rows, picture_columns, video_columns
from tokenloom.sources.robot.keys import camera_keys, natural_key
from tokenloom.sources.robot.recording import SUCCESS_KEYS, Recording, Recordings, Series, leaf_name, recording_name

_VERSIONS = ("v2.0", "v2.1", "v3.0")


def read_lerobot(root: Path, notes: Notes) -> Recordings:
    """Yield the episodes under `data/` that `meta/` lists. Where the two disagree, that is noted."""
    info: dict[str, Any] = next((value for _, value in read_json_values(root / "meta/info.json")), {})
    version = info.get("codebase_version")
    require(
        version in _VERSIONS,
        f"{root} has the LeRobot version {version!r}. Convert it to one that is read: {', '.join(_VERSIONS)}.",
    )
    cameras = tuple(key for key, feature in info["features"].items() if feature["dtype"] in ("image", "video"))
    columns = ("episodeindex", "tasks", "length", *SUCCESS_KEYS, *map(normalize_name, video_columns(cameras)))
    listed = {row["episode_index"]: row for row in _meta_rows(root, "episodes", *columns)}
    # pandas saves the task text as the index, which has no name in some versions.
    tasks = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in _meta_rows(root, "tasks")}
    finder = LeRobotCameras(root, info.get("fps"), cameras, listed)
    features = {key: feature for key, feature in info["features"].items() if key not in cameras}
    lengths: dict[int, list[int]] = {}  # The frames of each recording that has an episode index.
    # The files are searched for, because some published data sets have a wrong `data_path` in their info.json.
    for path in sorted(root.glob("data/**/[!.]*.parquet"), key=natural_key):
        numbers: Counter[int] = Counter()
        for rows, series, is_corrected in _read_data_file(path, features, cameras, notes):
            index, frames = rows.episode, len(rows.numbers)
            lengths.setdefault(index, []).append(frames)
            numbers[index] += 1
            if listed and index not in listed:
                continue
            row = listed.get(index, {})
            texts = _task_texts(root, series, tasks, notes)
            metadata = {key: value for key, value in row.items() if leaf_name(key) in SUCCESS_KEYS}
            metadata |= {"fps": info.get("fps"), "task": next(iter(texts), None) or row.get("tasks")}
            if texts:
                series["task"] = Series((frames,), texts.copy, numeric=False)
            name = recording_name(path, index, numbers[index])
            recording = Recording(name, series, metadata, cameras, is_corrected=is_corrected)
            yield replace(recording, frames={key: finder.frames(key, rows) for key in camera_keys(recording)})
    require(lengths, f"{root} has no episodes under data/. Download its Parquet files too.")
    _check_metadata(root, info, listed, lengths, notes)


def _task_texts(root: Path, series: dict[str, Series], tasks: dict[int, Any], notes: Notes) -> list[Any]:
    """The task of each frame, or None for a frame whose `task_index` is unknown."""
    indices = np.ravel(series["task_index"].read()).tolist() if "task_index" in series else []
    if tasks and not set(indices) <= tasks.keys():
        notes.warn(f"episode(s) of {root} have a task_index that meta/ does not list.")
    return [tasks.get(index) for index in indices]


def _meta_rows(root: Path, name: str, *columns: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a table under `meta/`. It is Parquet from v3.0 on, and JSON Lines before."""
    files = [*root.glob(f"meta/{name}.parquet"), *root.glob(f"meta/{name}/*/[!.]*.parquet")]
    tables = [read_parquet_records(path, None, columns, Notes()) for path in files]
    for table in tables or map(read_json_values, root.glob(f"meta/{name}.jsonl")):
        yield from (row for _, row in table)


def _read_data_file(
    path: Path, features: dict[str, Any], cameras: tuple[str, ...], notes: Notes
) -> Iterator[tuple[Rows, dict[str, Series], bool]]:
    """Yield each recording of a data file: its rows, its lazy series, and whether it was split or sorted."""
    import pyarrow.parquet

    with blame_file(path), pyarrow.parquet.ParquetFile(path) as file:
        check_parquet_size(path, file.metadata)

        @cache
        def column(key: str) -> Any:
            with blame_file(path):  # The caller loads columns later, so the outer handler does not see this error.
                return file.read([key], use_threads=False)[key]

        def read(key: str, rows: Any) -> Any:
            return column(key).take(rows).to_pylist()

        # Before v3.0, each episode has a file of its own.
        if single_episode := re.fullmatch(r"episode_(\d+)", path.stem):
            episodes = {int(single_episode[1]): np.arange(file.metadata.num_rows)}
        else:
            indices = np.ravel(column("episode_index").to_pylist())
            episodes = {int(index): np.flatnonzero(indices == index) for index in np.unique(indices)}
        keys = [key for key in file.schema_arrow.names if key in features]
        for key in file.schema_arrow.names:
            if key not in features and key not in cameras:
                notes.unused_key(key, "LeRobot data file")
        clock = next((key for key in ("frame_index", "timestamp") if key in file.schema_arrow.names), None)
        absolute = path.absolute()
        pictures = picture_columns(file.schema_arrow)
        for index, stored in episodes.items():
            parts = _split_recordings(stored, np.ravel(read(clock, stored)), clock, notes) if clock else [stored]
            offset = 0
            for rows in parts:
                series = {key: _lazy_series(features[key], len(rows), partial(read, key, rows)) for key in keys}
                share = (offset, len(stored)) if len(parts) > 1 else None
                yield Rows(absolute, index, rows, share, pictures), series, not np.array_equal(rows, stored)
                offset += len(rows)


def _split_recordings(rows: Any, times: Any, clock: str, notes: Notes) -> list[Any]:
    """Split the rows of one episode index where its clock restarts. Rows that are only out of order are sorted."""
    times = times.astype(np.float64)
    restarts = np.flatnonzero(np.diff(times) < 0) + 1
    if clock == "timestamp":  # A wall clock may also jitter, so only a return to its start counts.
        restarts = restarts[times[restarts] <= times[:1]]
    elif len(restarts) and len(np.unique(times)) == len(times):
        notes.warn("episode(s) have rows out of order, and are sorted by frame_index.")
        return [rows[np.argsort(times)]]
    return np.split(rows, restarts)


def _lazy_series(feature: dict[str, Any], frames: int, read: Any) -> Series:
    shape = tuple(feature["shape"])
    names = tuple(_flatten_names(feature.get("names")))
    one_name_per_column = shape == (len(names),)
    return Series((frames, *shape), read, feature["dtype"] != "string", names if one_name_per_column else None)


def _flatten_names(names: Any) -> list[str]:
    """Flatten column names, which come as a list, a list of lists, {"motors": [...]} or {name: index}."""
    if isinstance(names, dict):
        has_indices = all(isinstance(index, int) for index in names.values())
        names = sorted(names, key=names.__getitem__) if has_indices else list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item)]
    return [] if names is None else [str(names)]


def _check_metadata(
    root: Path, info: dict[str, Any], listed: dict[int, Any], lengths: dict[int, list[int]], notes: Notes
) -> None:
    """Note where the recordings under `data/` disagree with `meta/`."""

    def warn(problem: str, episodes: list[Any]) -> None:
        shown = ", ".join(map(str, episodes[:10])) + (" and more" if len(episodes) > 10 else "")
        notes.warn(f"episode(s) of {root} {problem}: {shown}.", len(episodes))

    warn("are listed in meta/ but absent", sorted(listed.keys() - lengths.keys()))
    warn("are left out, as they are not listed in meta/", sorted(lengths.keys() - listed.keys()) if listed else [])
    reused = [index for index, own in lengths.items() if len(own) > 1]
    warn("hold several recordings under one episode_index, and each is read as an episode", reused)
    wrong = []
    for index, own in lengths.items():
        expected = listed.get(index, {}).get("length")
        if expected is not None and set(own) != {expected}:
            wrong.append(f"{index} ({' + '.join(map(str, own))} frames, not {expected})")
    warn("differ from their length in meta/, and are read as stored", wrong)
    totals = {"episode": sum(map(len, lengths.values())), "frame": sum(map(sum, lengths.values()))}
    for unit, count in totals.items():
        if (expected := info.get(f"total_{unit}s")) not in (None, count):
            notes.warn(f"{unit}(s) are stored in {root}, but total_{unit}s in its meta/info.json is {expected}.", count)
