"""LeRobot data sets v2.0, v2.1 and v3.0, read a column at a time and without `lerobot`."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.jsonfiles import read_values
from tokenloom.sources.io.parquet import check_size, read_parquet
from tokenloom.sources.robot.keys import natural
from tokenloom.sources.robot.recording import Recording, Series

logger = logging.getLogger(__name__)

VERSIONS = ("v2.0", "v2.1", "v3.0")


def read_lerobot(root: Path) -> Iterator[Recording]:
    """The episodes under `data/` that `meta/` lists. Those that only one of the two has are reported."""
    info: dict[str, Any] = next((value for _, value in read_values(root / "meta/info.json")), {})
    version = info.get("codebase_version")
    require(
        version in VERSIONS,
        f"{root} has the LeRobot version {version!r}. Convert it to one that is read: {', '.join(VERSIONS)}.",
    )
    listed = {row["episode_index"]: row.get("tasks") for row in _metadata(root, "episodes", "episodeindex", "tasks")}
    # pandas saves the text as its index, which has no name in some versions.
    tasks = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in _metadata(root, "tasks")}
    cameras = tuple(key for key, feature in info["features"].items() if feature["dtype"] in ("image", "video"))
    found = set()
    # The files are searched for, since published sets have a wrong `data_path` in their info.json.
    for path in sorted(root.glob("data/**/[!.]*.parquet"), key=natural):
        for index, series in _episodes(path, info["features"], cameras):
            found.add(index)
            if index in listed or not listed:
                numbers = np.ravel(series["task_index"].read() if "task_index" in series else [])
                task = tasks.get(numbers[0]) if len(numbers) else None
                facts = {"fps": info.get("fps"), "task": task or listed.get(index)}
                yield Recording(f"{path}, episode {index}", series, facts, cameras)
    require(found, f"{root} has no episodes under data/. Download its Parquet files too.")
    _report(root, set(listed) - found, "listed in meta/ but absent")
    _report(root, found - set(listed or found), "not listed in meta/")


def _metadata(root: Path, name: str, *columns: str) -> Iterator[dict[str, Any]]:
    """The rows of a table under `meta/`: Parquet from v3.0 on, JSON Lines before."""
    files = [*root.glob(f"meta/{name}.parquet"), *root.glob(f"meta/{name}/*/[!.]*.parquet")]
    tables = [read_parquet(path, names=columns) for path in files]
    for table in tables or map(read_values, root.glob(f"meta/{name}.jsonl")):
        yield from (row for _, row in table)


def _episodes(
    path: Path, features: dict[str, Any], cameras: tuple[str, ...]
) -> Iterator[tuple[int, dict[str, Series]]]:
    """The index and the series of each episode in a data file."""
    import pyarrow
    import pyarrow.parquet

    @contextmanager
    def named() -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path} is damaged ({error}). Copy it again.") from None

    with named(), pyarrow.parquet.ParquetFile(path) as file:
        check_size(path, file.metadata)

        @cache
        def column(key: str) -> Any:
            with named():  # this runs in the caller, outside the block above
                return file.read([key], use_threads=False)[key]

        def read(key: str, rows: Any) -> Any:
            return column(key).take(rows).to_pylist()

        if alone := re.fullmatch(r"episode_(\d+)", path.stem):
            episodes = {int(alone[1]): np.arange(file.metadata.num_rows)}
        else:
            indices = np.ravel(column("episode_index").to_pylist())
            episodes = {int(index): np.flatnonzero(indices == index) for index in np.unique(indices)}
        stored = {key: features[key] for key in file.schema_arrow.names if key in features and key not in cameras}
        for index, rows in episodes.items():
            yield index, {key: _series(feature, len(rows), partial(read, key, rows)) for key, feature in stored.items()}


def _series(feature: dict[str, Any], frames: int, read: Any) -> Series:
    shape, names = tuple(feature["shape"]), tuple(_flatten(feature.get("names")))
    return Series((frames, *shape), read, feature["dtype"] != "string", names if (len(names),) == shape else None)


def _flatten(names: Any) -> list[str]:
    """Column names come as a list, a list of lists, {"motors": [...]} or {name: place}."""
    if isinstance(names, dict):
        places = all(isinstance(place, int) for place in names.values())
        names = sorted(names, key=names.__getitem__) if places else list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten(item)]
    return [] if names is None else [str(names)]


def _report(root: Path, indices: set[int], problem: str) -> None:
    if indices:
        shown = ", ".join(map(str, sorted(indices)[:10])) + (", ..." if len(indices) > 10 else "")
        logger.warning("%s: left out %d episode(s) %s: %s.", root, len(indices), problem, shown)
