"""The episodes of a run's sources, as the store takes them: selected, with their columns in one order, and split."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tokenloom.core.errors import require
from tokenloom.data.blocks import mapped
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.data.robot.selection import Selection
from tokenloom.data.splits import held_out_episodes
from tokenloom.robot.config import RobotConfig
from tokenloom.robot.embodiment import Robot
from tokenloom.sources.io.hub_sets import with_local_folders
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.walk import as_paths, name_paths
from tokenloom.sources.robot.align import align_episode
from tokenloom.sources.robot.episodes import Episode, read_joined_episodes

Names = tuple[str, ...] | None


@dataclass
class Source:
    """One source of the data while it is read."""

    config: SourceConfig
    robot: RobotConfig
    notes: Notes = field(default_factory=Notes)
    left_out: list[tuple[Episode, str]] = field(default_factory=list)
    """Each with the reason. Their actions have no columns."""
    names: tuple[Names, Names] = (None, None)
    """The names of the action columns and of the state columns."""
    is_corrected: bool = False
    """Whether a store of version 1 would hold these files' episodes differently."""


class SourceReader:
    """Reads the sources once, one after the other. `known` are the robots of a policy that training starts from."""

    def __init__(self, data: DataConfig, robot: RobotConfig, known: Sequence[Robot], cameras: bool = False) -> None:
        self._cameras = cameras
        self.sources = [Source(config, config.robot or robot) for config in data.sources]
        self._data = data.with_defaults()
        self._known = known
        self._selection = Selection(data)

    def __iter__(self) -> Iterator[tuple[Source, Iterator[Episode]]]:
        for source in self.sources:
            yield source, self._episodes(source)
        self._selection.check()

    def _episodes(self, source: Source) -> Iterator[Episode]:
        """The source's episodes, and then those of its validation data. All have states, if only of width 0."""
        config, split_files = source.config, bool(self._data.split_files)
        groups = filter(None, (config.paths, as_paths(config.validation_path)))
        paths = [with_local_folders(group, videos=self._cameras) for group in groups]
        require(not config.include, "data.include is for text, and this is taken for robot data. Set --data.kind text.")
        episodes = read_joined_episodes(
            paths,
            config.actions,
            config.states,
            config.encoding,
            source.notes,
            by_content=self._data.file_order == "content",
            split_files=split_files,
            exclude=config.file_choice.exclude,
        )
        if not split_files and not config.validation_path:
            episodes = (replace(episode, split=None) for episode in episodes)
        for read in self._selection.apply(episodes, source.left_out):
            episode = self._aligned(source, read)
            source.names = episode.action_names, episode.state_names
            source.is_corrected |= episode.is_corrected or episode is not read
            yield replace(episode, states=np.empty((len(episode.actions), 0))) if episode.states is None else episode

    def _aligned(self, source: Source, episode: Episode) -> Episode:
        """Put the columns in the order that the source's robot has in the policy, or in an earlier source."""
        orders = [
            (each.action_names, each.state_names) for each in self._known if source.robot.name in (None, each.name)
        ]
        orders += [each.names for each in self.sources if each is not source and each.robot == source.robot]
        if (episode.action_names, episode.state_names) in orders:
            return episode
        for action_names, state_names in orders:
            if (aligned := align_episode(episode, action_names, state_names)) is not episode:
                order = ", ".join(aligned.action_names or aligned.state_names or ())
                source.notes.remark(f"episode(s) have their columns in another order, and are aligned to: {order}.")
                return aligned
        return episode


def digest(episodes: Iterable[Episode]) -> str:
    """A hash of all that the store holds of the episodes."""
    hashed = hashlib.sha256()
    for e in episodes:
        optional = [value for value in (e.split, e.frame_tasks) if value]
        hashed.update(json.dumps([e.actions.shape, e.fps, e.task, e.action_names, e.state_names, *optional]).encode())
        hashed.update(np.asarray(e.actions, "<f8").tobytes() + np.asarray(e.states, "<f8").tobytes())
    return hashed.hexdigest()


def copy_frames(path: Path, episodes: Iterable[Episode]) -> list[Episode]:
    """Write each frame's action and state as one row. The episodes that come back are views of that file."""
    heads = []
    with path.open("wb") as file:
        for episode in episodes:
            assert episode.states is not None
            rows = np.hstack([episode.actions, episode.states]).astype("<f8")
            width = episode.actions.shape[1]
            file.write(rows.tobytes())
            heads.append((replace(episode, actions=np.empty(0), states=None), len(rows)))
    if not heads:
        return []
    parts = np.split(mapped(path, "<f8", rows.shape[1]), np.cumsum([count for _, count in heads])[:-1])
    return [
        replace(e, actions=part[:, :width], states=part[:, width:]) for (e, _), part in zip(heads, parts, strict=True)
    ]


def with_splits(source: Source, episodes: Sequence[Episode], share: float) -> list[Episode]:
    """Put each episode in a split. If none is marked for validation, a `share` of them is held out."""
    held = np.array([episode.split == "validation" for episode in episodes], bool)
    reasons = "; ".join(dict.fromkeys(reason for _, reason in source.left_out))
    where = name_paths(source.config.paths)
    require(len(held), f"Every episode of {where} is left out: {reasons}.")
    require(not held.all(), f"Every episode of {where} is for validation, so none is left to train on.")
    if not held.any():
        held = held_out_episodes(len(episodes), share)
    return [replace(e, split="validation" if is_held else "train") for e, is_held in zip(episodes, held, strict=True)]
