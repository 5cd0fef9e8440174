"""Read LeRobot data sets v2.0, v2.1 and v3.0 one column at a time, without the `lerobot` package."""

import logging
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import require
from tokenloom.sources.io.jsonfiles import read_json_values
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.parquet import check_parquet_size, read_parquet_records
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot.keys import natural_key
from tokenloom.sources.robot.recording import Recording, Recordings, Series

log = logging.getLogger(__name__)

VERSIONS = ("v2.0", "v2.1", "v3.0")


def read_lerobot(root: Path) -> Recordings:
    """Yield the episodes under `data/` that `meta/` lists. An episode that only one of them has gets a warning."""
    info: dict[str, Any] = next((value for _, value in read_json_values(root / "meta/info.json")), {})
    version = info.get("codebase_version")
    require(
        version in VERSIONS,
        f"{root} has the LeRobot version {version!r}. Convert it to one that is read: {', '.join(VERSIONS)}.",
    )
    listed = {row["episode_index"]: row.get("tasks") for row in _meta_rows(root, "episodes", "episodeindex", "tasks")}
    # pandas saves the task text as the index, which has no name in some versions.
    tasks = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in _meta_rows(root, "tasks")}
    cameras = tuple(key for key, feature in info["features"].items() if feature["dtype"] in ("image", "video"))
    features = {key: feature for key, feature in info["features"].items() if key not in cameras}
    found = set()
    # The files are searched for, because some published data sets have a wrong `data_path` in their info.json.
    for path in sorted(root.glob("data/**/[!.]*.parquet"), key=natural_key):
        for index, series in _read_data_file(path, features):
            found.add(index)
            if index in listed or not listed:
                task_indices = np.ravel(series["task_index"].read() if "task_index" in series else [])
                task = tasks.get(task_indices[0]) if len(task_indices) else None
                metadata = {"fps": info.get("fps"), "task": task or listed.get(index)}
                yield Recording(f"{path}, episode {index}", series, metadata, cameras)
    require(found, f"{root} has no episodes under data/. Download its Parquet files too.")
    _warn_left_out(root, set(listed) - found, "listed in meta/ but absent")
    _warn_left_out(root, found - set(listed or found), "not listed in meta/")


def _meta_rows(root: Path, name: str, *columns: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a table under `meta/`. It is Parquet from v3.0 on, and JSON Lines before."""
    files = [*root.glob(f"meta/{name}.parquet"), *root.glob(f"meta/{name}/*/[!.]*.parquet")]
    tables = [read_parquet_records(path, None, columns, Notes()) for path in files]
    for table in tables or map(read_json_values, root.glob(f"meta/{name}.jsonl")):
        yield from (row for _, row in table)


def _read_data_file(path: Path, features: dict[str, Any]) -> Iterator[tuple[int, dict[str, Series]]]:
    """Yield the index and the lazily loaded series of each episode in one Parquet data file."""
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
        for index, rows in episodes.items():
            yield index, {key: _lazy_series(features[key], len(rows), partial(read, key, rows)) for key in keys}


def _lazy_series(feature: dict[str, Any], frames: int, read: Any) -> Series:
    shape, names = tuple(feature["shape"]), tuple(_flatten_names(feature.get("names")))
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


def _warn_left_out(root: Path, indices: set[int], problem: str) -> None:
    if indices:
        shown = ", ".join(map(str, sorted(indices)[:10])) + (", ..." if len(indices) > 10 else "")
        log.warning("%s: left out %d episode(s) %s: %s.", root, len(indices), problem, shown)
