"""Reading what a run's folder says of its history, also while it is being written."""

import contextlib
import itertools
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.checkpoint.format import scan
from tokenloom.core.errors import require
from tokenloom.core.settings import flatten, from_dict
from tokenloom.core.toml import parse_toml
from tokenloom.schedules.curves import Schedule, ScheduleConfig
from tokenloom.storage.run_folder import CHECKPOINTS, CONFIG, RUN_RECORD

Series = NDArray[np.float64]  # (points, 2): the step and the value.


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # By dotted key.
    series: dict[str, Series]
    samples: dict[int, list[dict[str, str]]]
    launches: list[dict[str, Any]]
    checkpoints: list[int]
    phases: list[tuple[str, int, int]]  # The name, and the steps taken before and after it.

    @property
    def step(self) -> int:
        return max((int(points[-1, 0]) for points in self.series.values()), default=0)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is named by as much of the end of its path as tells them all apart."""
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    depth = next(n for n in itertools.count(1) if len({path.parts[-n:] for path in paths}) == len(paths))
    return [_read_run(path, "/".join(path.parts[-depth:])) for path in paths]


def _read_run(path: Path, name: str) -> Run:
    require((path / RUN_RECORD).is_file(), f"{path} is not a tokenloom run. Give a folder that was a run's --out.")
    table = parse_toml(path / CONFIG) if (path / CONFIG).exists() else {}  # Not while the data is prepared.
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
    samples = {}
    for line in _lines(path / "metrics.jsonl"):
        step = line.pop("step")
        for key, value in line.items():
            if isinstance(value, int | float) and math.isfinite(value):
                columns[key].extend((step, value))
        if line.get("samples"):
            samples[step] = line["samples"]
    return Run(
        name=name,
        settings={key: value for key, value in flatten(table).items() if key != "out"},
        series={key: np.frombuffer(values).reshape(-1, 2) for key, values in columns.items()},
        samples=samples,
        launches=list(_lines(path / "launches.jsonl")),
        checkpoints=[checkpoint.step for checkpoint in scan(path / CHECKPOINTS)[0]],
        phases=_phases(table),
    )


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    """Those that are whole. The last may be torn."""
    with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def _phases(table: dict[str, Any]) -> list[tuple[str, int, int]]:
    if not (steps := table.get("train", {}).get("steps")):
        return []
    schedule = Schedule(from_dict(ScheduleConfig, table.get("schedule", {}), "schedule."), steps)
    edges = sorted({0, schedule.warmup, schedule.decay_start, schedule.decay_end, steps})
    return [(schedule.phase(first), first, last) for first, last in itertools.pairwise(edges)]
