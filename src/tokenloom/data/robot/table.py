"""The table of a store's episodes, for people to read. Training does not depend on it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from tokenloom.data.robot.dataset import RobotDataset, read_typed_json
from tokenloom.data.store import SPLITS, Split, Store


@dataclass(frozen=True)
class EpisodeRow:
    name: str
    frames: int
    """The recorded length."""
    tasks: list[str]
    success: bool | None = None
    split: Split | None = None
    """None if the episode is left out."""
    left_out: str | None = None
    """The reason why it is."""
    first: int = 0
    """The row of the source's frames file at which the recording begins."""
    idle: tuple[int, int] = (0, 0)
    """The idle frames at its start, and at its end. They are trained on only if `data.trim_idle` is false."""
    spikes: tuple[int, ...] = ()
    """The frames that have a spike, or had one before `data.clip_spikes` replaced it."""


def write_episode_rows(folder: Path, source: int, rows: Sequence[EpisodeRow]) -> None:
    (folder / f"{source}.episodes.json").write_text(json.dumps(list(map(asdict, rows))), encoding="utf-8")


def episode_rows(store: Store, source: int) -> list[EpisodeRow]:
    """The episodes of a source in the order of its frames file, and then those that are left out."""
    if f"{source}.episodes.json" in store.files:
        return read_typed_json(store.folder / f"{source}.episodes.json", list[EpisodeRow])
    found = []  # An older store has no such table, but its chunks say where each episode lies.
    for split in SPLITS:
        files = RobotDataset(store, split).sources[source]
        for first, stop, task in np.unique(files.chunks[:, 3:], axis=0).tolist():
            found.append((first, stop - first, [files.tasks[task]], split))
    return [
        EpisodeRow(f"episode {number}", frames, tasks, split=split, first=first)
        for number, (first, frames, tasks, split) in enumerate(sorted(found))
    ]
