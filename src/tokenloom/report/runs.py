"""Reads the history of a run from its folder. The run may still be training."""

import contextlib
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.checkpoint.format import MODEL_RECORD, VERSION, scan
from tokenloom.checkpoint.recovery import run_settings, warn_of_gaps
from tokenloom.core.errors import DamagedError, require
from tokenloom.core.settings import flatten, from_dict
from tokenloom.schedules.curves import Schedule, ScheduleConfig
from tokenloom.storage.records import read_record
from tokenloom.storage.run_folder import RunFolder, is_run, read_log

COLORS = ("#2f74d0", "#e0702a", "#1a9e77", "#c2509b", "#8465d6", "#b8960c", "#27a5bf", "#d4464b")
_MAX_SAMPLED_STEPS = 12

Series = NDArray[np.float64]
"""The finite values of one metric, with shape (points, 2). Each row is a step and the value at that step."""


class Run:
    """Everything that the report shows about one run."""

    def __init__(self, folder: RunFolder, name: str, color: str) -> None:
        require(is_run(folder.path), f"{folder.path} is not a tokenloom run. Give a folder that was a run's --out.")
        self.folder = folder
        self.name = name
        self.color = color
        self.series, self.samples = _read_metrics(folder)
        self.step = max((int(points[-1, 0]) for points in self.series.values()), default=0)
        self.launches = [line for line, _ in read_log(folder.launches)]
        self.checkpoints, _ = scan(folder.checkpoints)
        if self.checkpoints:
            warn_of_gaps(folder, self.checkpoints[-1])

        # A run that is still preparing its data has no settings yet, and so no learning-rate schedule.
        config = run_settings(folder)
        self.settings = {key: value for key, value in flatten(config).items() if key != "out"}
        schedule = from_dict(ScheduleConfig, config.get("schedule", {}), "schedule.")
        total_steps = self.settings.get("train.steps")
        self.phases = Schedule(schedule, total_steps).phases() if total_steps else []

    def parameter_count(self) -> int | None:
        """The number of parameters, which is unknown until the first checkpoint is saved."""
        for checkpoint in self.checkpoints:
            with contextlib.suppress(DamagedError):  # A running trainer may delete a checkpoint at any moment.
                return read_record(checkpoint.path / "model" / MODEL_RECORD, "model", VERSION).get("parameters")
        return None

    def tokens_at(self, steps: Any) -> NDArray[np.float64]:
        """The number of tokens trained on after each of `steps`, interpolated where it was not logged."""
        points = np.vstack([(0, 0), self.series.get("tokens", (0, 0))])
        return np.interp(steps, points[:, 0], points[:, 1])

    def wall_time(self) -> float:
        """The seconds spent in the training loop, summed over launches.

        A launch records its `seconds` when it ends. For one that has not (it is running, was killed, or is from an
        older version), the time of its logged steps is recovered from their throughput. That is a lower bound,
        because it leaves out validation, checkpointing and the steps that a later launch redid.
        """
        steps, throughput = self.series.get("tokens_per_second", np.empty((0, 2))).T
        step_tokens = self.tokens_at(steps) - self.tokens_at(steps - 1)
        step_seconds = step_tokens / np.where(throughput > 0, throughput, np.inf)
        total, end = 0.0, math.inf
        for launch in reversed(self.launches):
            total += launch.get("seconds", step_seconds[(launch["step"] < steps) & (steps <= end)].sum())
            end = min(end, launch["step"])
        return total


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each run once, and name it by the fewest trailing path components that tell all runs apart."""
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    depth = next(n for n in itertools.count(1) if len({path.parts[-n:] for path in paths}) == len(paths))
    colors = itertools.cycle(COLORS)
    return [Run(RunFolder(path), "/".join(path.parts[-depth:]), next(colors)) for path in paths]


def _read_metrics(folder: RunFolder) -> tuple[dict[str, Series], dict[int, list[dict[str, str]]]]:
    """The numeric metrics by name, and the samples by step: the first, the last, and some spread evenly between."""
    # An array takes 16 bytes a point, where a list of Python floats would take several times as much.
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
    samples = []
    for line, _ in read_log(folder.metrics):
        step = line.pop("step")
        for key, value in line.items():
            if isinstance(value, int | float) and math.isfinite(value):
                columns[key].extend((step, value))
        if line.get("samples"):
            samples.append((step, line["samples"]))
    shown = np.linspace(0, len(samples) - 1, min(len(samples), _MAX_SAMPLED_STEPS))
    series = {key: np.frombuffer(values).reshape(-1, 2) for key, values in columns.items()}
    return series, dict(samples[round(index)] for index in shown)
