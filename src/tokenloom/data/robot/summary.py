"""What `tokenloom data show` says of a robot store: its episodes, columns and diagnosis, and plots of its joints."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tokenloom.core.printable import printable
from tokenloom.core.settings import to_dict
from tokenloom.data.preview import Curve, JointPlot, Preview
from tokenloom.data.robot.cameras.stored import film_strips
from tokenloom.data.robot.dataset import RobotDataset, SourceFiles
from tokenloom.data.robot.table import EpisodeRow, episode_rows
from tokenloom.data.store import Store
from tokenloom.robot.embodiment import Robot
from tokenloom.storage.records import parse_record

_PLOTTED_EPISODES = 3


@dataclass(frozen=True)
class StoredDiagnosis:
    robot: str
    findings: list[str]
    space: str | None
    """The suggested space, as TOML."""

    def __str__(self) -> str:
        findings = "".join(f"\n  {finding}" for finding in self.findings)
        advice = "# Check this space, save it as space.toml, and give --robot.space space.toml to a new run."
        return printable(f"The data contradicts the action space of {self.robot}.{findings}\n{advice}\n{self.space}")


def stored_diagnoses(store: Store) -> list[StoredDiagnosis]:
    """The diagnoses that have findings. An older store has none."""
    diagnoses = parse_record(store.record.get("diagnoses", []), list[StoredDiagnosis], store.folder)
    return [diagnosis for diagnosis in diagnoses if diagnosis.findings]


def preview_episodes(dataset: RobotDataset) -> Preview:
    """The plots show episodes of the data set's split. All else describes both splits."""
    store, robots = dataset.store, dataset.processor.robots
    tables = [(files, episode_rows(store, number)) for number, files in enumerate(dataset.sources)]
    episodes = [_episode(row, robots[files.robot]) for files, rows in tables for row in rows if row.split]
    columns: list[dict[str, Any]] = []
    plots: list[JointPlot] = []
    for number in dict.fromkeys(files.robot for files in dataset.sources):
        robot = robots[number]
        own = [(files, rows) for files, rows in tables if files.robot == number]
        columns += _columns(robot, [files for files, _ in own])
        candidates = [(files, row) for files, rows in own for row in rows if row.split == dataset.split]
        plots += _plots(robot, candidates, f"{robot.name}: " if robots[1:] else "")
    first = robots[dataset.sources[0].robot]
    diagnoses = stored_diagnoses(store)
    details = {
        "episodes": episodes,
        "actions": list(map(first.column_name, range(first.space.width))),
        "states": list(map(first.state_name, range(first.state_width))),
        "fps": first.settings.fps,
        "cameras": parse_record(store.record.get("cameras"), list[str], store.folder),
        "used_cameras": to_dict(vision.cameras) if (vision := dataset.processor.vision) else [],
        "columns": columns,
        "left_out": [
            {"name": row.name, "frames": row.frames, "reason": row.left_out}
            for _, rows in tables
            for row in rows
            if not row.split
        ],
        "findings": [finding for diagnosis in diagnoses for finding in diagnosis.findings],
        "suggested_space": next((each.space for each in diagnoses if each.robot == first.name), None),
        "diagnoses": list(map(asdict, diagnoses)),
    }
    return Preview(details=details, plots=plots, strips=film_strips(dataset))


def _episode(row: EpisodeRow, robot: Robot) -> dict[str, Any]:
    return {
        "name": row.name,
        "split": row.split,
        "frames": row.frames,
        "tasks": [task for task in row.tasks if task],
        "robot": robot.name,
        "success": row.success,
        "idle": sum(row.idle),
        "spikes": list(row.spikes),
    }


def _columns(robot: Robot, sources: list[SourceFiles]) -> Iterator[dict[str, Any]]:
    """The range of each action column and then of each state column, and how the space reads the former."""
    low = np.min([files.frames.min(axis=0) for files in sources], axis=0).tolist()
    high = np.max([files.frames.max(axis=0) for files in sources], axis=0).tolist()
    meanings: dict[int, str] = {}
    for c in robot.space.components:
        meaning = "level" if c.levels else f"{c.mode} {c.format or c.kind}".removesuffix(" linear")
        meanings |= dict.fromkeys(c.columns, meaning)
    width = robot.space.width
    for place in range(width + robot.state_width):
        if place < width:
            column = {"kind": "action", "number": place, "name": robot.column_name(place)}
            column["read_as"] = meanings.get(place, "ignored")
        else:
            column = {"kind": "state", "number": place - width, "name": robot.state_name(place - width)}
        yield {"robot": robot.name, **column, "min": low[place], "max": high[place]}


def _plots(robot: Robot, candidates: list[tuple[SourceFiles, EpisodeRow]], prefix: str) -> Iterator[JointPlot]:
    """A plot of each action column with the state column that measures it, and one of each other state column."""
    if not candidates:
        return
    # The episodes with the most spikes and the most idle frames are among those shown.
    places = range(len(candidates))
    spiked = max(places, key=lambda place: len(candidates[place][1].spikes))
    idlest = max(places, key=lambda place: sum(candidates[place][1].idle))
    shown = [candidates[place] for place in sorted([*dict.fromkeys([spiked, idlest, *places])][:_PLOTTED_EPISODES])]

    width = robot.space.width
    joints: list[tuple[str, int | None, int | None]] = [
        (robot.column_name(column), column, width + state if state >= 0 else None)
        for column, state in enumerate(robot.matching)
    ]
    unmatched = [state for state in range(robot.state_width) if state not in robot.matching]
    joints += [(robot.state_name(state), None, width + state) for state in unmatched]
    for title, commanded, measured in joints:
        curves: list[Curve] = []
        for episode, (files, row) in enumerate(shown):
            curves += _curves(episode, row, files.frames[row.first : row.first + row.frames], commanded, measured)
        yield JointPlot(prefix + title, [row.name for _, row in shown], curves)


def _curves(
    episode: int, row: EpisodeRow, rows: np.ndarray, commanded: int | None, measured: int | None
) -> list[Curve]:
    """One joint in one episode. `commanded` and `measured` are columns of `rows`, and the marks lie on the first."""
    frames, curves = np.arange(len(rows)), []
    if commanded is not None:
        curves.append(Curve(episode, "commanded", frames, rows[frames, commanded]))
    if measured is not None:
        curves.append(Curve(episode, "measured", frames, rows[frames, measured]))
    values, spikes = curves[0].values, frames[np.isin(frames, row.spikes)]
    for idle in (frames[: row.idle[0]], frames[len(frames) - row.idle[1] :]):
        curves.append(Curve(episode, "idle", idle, values[idle]))
    curves.append(Curve(episode, "spike", spikes, values[spikes]))
    return [curve for curve in curves if len(curve.frames)]
