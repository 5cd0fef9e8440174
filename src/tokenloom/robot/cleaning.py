"""Two faults of real recordings: spikes, and idle frames before the operator begins to move.

What counts as either is fitted to the training episodes, column by column, so that no unit is assumed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenloom.actions.geometry.paths import Geometry, offsets_of
from tokenloom.actions.kernels.motion import Floats
from tokenloom.robot.chunks import even_sample, states_of
from tokenloom.sources.robot.episodes import Episode

_SPIKE_FRAMES = 3  # The longest spike. A value that stays away for longer is motion.
_SPIKE_STEPS = 10  # A spike is larger than this many of a column's usual steps,
_SPIKE_SHARE = 0.1  # and than this share of its range.
_MOTION_SHARE = 0.02  # A column has begun to move once it is this share of its range from where it started.
_KEPT_FRAMES = 4  # The frames that are kept before that, since motion begins gently.
_HOME_SHARE = 0.15  # An episode ends at home if every column is back within this share of its range.
_HOMES = 1000  # The most start poses that are compared.


@dataclass(frozen=True)
class SpikeFilter:
    """A spike is a value that lies far from the median of its neighbours in time, as a glitch of a sensor does."""

    thresholds: Floats  # For each action column, and then each state column.

    @classmethod
    def fit(cls, episodes: Sequence[Episode], exempt: Sequence[int]) -> "SpikeFilter":
        """`exempt` are the action columns that jump by their nature: levels, angles and rotations."""
        sample = [_rows(episode) for episode in even_sample(episodes)]
        medians = [_running_median(rows) for rows in sample]
        steps = np.abs(np.concatenate([np.diff(each, axis=0) for each in medians]))
        usual = np.array([np.quantile(column[column > 0], 0.99) if column.any() else 0.0 for column in steps.T])
        ranges = np.ptp(np.concatenate(medians), axis=0)
        # A column that is otherwise still is measured against the widest one, since it may flicker by a little.
        thresholds = np.maximum(_SPIKE_STEPS * usual, _SPIKE_SHARE * np.where(usual > 0, ranges, ranges.max()))
        # If it pulses in most episodes, it is a button.
        pulses = np.mean([(rows != median).any(axis=0) for rows, median in zip(sample, medians, strict=True)], axis=0)
        thresholds[(usual == 0) & (pulses > 0.5)] = np.inf
        thresholds[list(exempt)] = np.inf
        return cls(thresholds)

    def __call__(self, episode: Episode) -> tuple[Episode, list[int]]:
        """The episode with the running median in place of each spike, and the frames that had one."""
        rows, width = _rows(episode), episode.actions.shape[1]
        if not (np.abs(np.diff(rows, axis=0)) > self.thresholds / _SPIKE_FRAMES).any():
            return episode, []
        medians = _running_median(rows)
        spikes = np.abs(rows - medians) > self.thresholds
        # A change of sign is the same rotation in a quaternion, and the same angle at half a turn.
        spikes[:, width:] &= (np.abs(rows + medians) > 0.1 * np.abs(rows))[:, width:]
        if not spikes.any():
            return episode, []
        rows = np.where(spikes, medians, rows)
        cleaned = replace(episode, actions=rows[:, :width], states=rows[:, width:])
        return cleaned, np.flatnonzero(spikes.any(axis=1)).tolist()


@dataclass(frozen=True)
class IdleTrimmer:
    """Finds the frames in which a robot waits at its start pose.

    There it nearly always goes on waiting, so a policy that imitates those frames never starts. The same goes for the
    end of an episode that returns to a start pose. Any other wait is kept: it teaches the policy to stop.
    """

    geometry: Geometry
    ranges: Floats  # For each cell: how far it travels over all episodes.
    thresholds: Floats  # For each cell: the distance that counts as motion.
    homes: Floats  # The first states of episodes.
    state_ranges: Floats

    @classmethod
    def fit(cls, geometry: Geometry, episodes: Sequence[Episode]) -> "IdleTrimmer":
        sample = even_sample(episodes)
        paths = [_path(geometry, episode) for episode in sample]
        ranges = np.ptp(np.concatenate([geometry.between(paths[0][:1], path) for path in paths]), axis=0)
        # Second differences measure the noise, which is all that a joint at rest shows.
        jitter = np.abs(np.concatenate([np.diff(geometry.between(path[:1], path), 2, axis=0) for path in paths]))
        thresholds = np.maximum(_MOTION_SHARE * ranges, 4 * np.median(jitter, axis=0) if len(jitter) else 0)
        homes = np.array([states_of(episode)[0] for episode in sample[:_HOMES]])
        return cls(geometry, ranges, thresholds, homes, np.ptp(np.concatenate(list(map(states_of, sample))), axis=0))

    def __call__(self, episode: Episode) -> range:
        """The frames to train on. An episode without any motion is kept whole."""
        path = _path(self.geometry, episode)
        waiting, stop = self._waiting(path), len(path)
        if waiting is None:
            return range(stop)
        start = max(0, waiting - _KEPT_FRAMES)
        if self._ends_at_home(path, states_of(episode)[-1]):
            stop -= (self._waiting(path[::-1].copy()) or 1) - 1
        return range(start, max(stop, start + 1))

    def _ends_at_home(self, path: Floats, state: Floats) -> bool:
        """Whether an episode ends about where it began, or in a state in which another one begins."""
        away = np.abs(self.geometry.between(path[:1], path[-1:]))
        is_back = (away <= np.maximum(_HOME_SHARE * self.ranges, self.thresholds)).all()
        is_known = (np.abs(self.homes - state) <= _HOME_SHARE * self.state_ranges).all(axis=1).any()
        return bool(is_back or (is_known and len(state)))

    def _waiting(self, path: Floats) -> int | None:
        """The number of idle frames at the start of a path, or None if it never moves."""
        moved = (np.abs(self.geometry.between(path[:1], path)) > self.thresholds).any(axis=1)
        for component in self.geometry.components:
            if component.levels:
                own = self.geometry.points[component.name]
                moved |= (path[:, own] != path[0, own]).any(axis=1)
        return int(moved.argmax()) if moved.any() else None


def trimmed(episode: Episode, frames: range) -> Episode:
    part = slice(frames.start, frames.stop)
    tasks = episode.frame_tasks and episode.frame_tasks[part]
    return replace(episode, actions=episode.actions[part], states=states_of(episode)[part], frame_tasks=tasks)


def _rows(episode: Episode) -> Floats:
    return np.hstack([episode.actions, states_of(episode)])


def _running_median(rows: Floats) -> Floats:
    padded = np.pad(rows, ((_SPIKE_FRAMES, _SPIKE_FRAMES), (0, 0)), mode="reflect")
    return np.sort(sliding_window_view(padded, 2 * _SPIKE_FRAMES + 1, axis=0))[..., _SPIKE_FRAMES]


def _path(geometry: Geometry, episode: Episode) -> Floats:
    offsets = offsets_of([len(episode.actions)])
    return geometry.path(np.asarray(episode.actions), offsets, geometry.origin[None], [(episode.name, 0)])
