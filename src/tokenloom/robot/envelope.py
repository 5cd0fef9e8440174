"""The envelope of a robot's demonstrations: how far, how fast, and how far ahead of the arm its commands went.

Distances are in physical units, with a number for each cell of the codec (`actions/kernels/motion.py`). So an angle
is measured the short way round, and a rotation by its rotation vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.robot.chunks import even_sample, states_of
from tokenloom.robot.embodiment import Robot
from tokenloom.sources.robot.episodes import Episode

Numbers = tuple[float, ...]

_WINDOW = 4  # Commands and motion are compared over this many frames, which averages out a sensor's noise.
_LAGS = np.arange(0, 12.5, 0.5)
_DRIVES = 0.8  # A delta or a velocity drives the state column whose change has this correlation with it.


@dataclass(frozen=True)
class Envelope:
    center: Numbers
    """A point amid the commands."""
    low: Numbers
    high: Numbers
    """The range of the commands, as vectors from `center`."""
    steps: Numbers
    """The largest change from one command to the next."""
    leads: tuple[Numbers, ...]
    """The largest distance from the measured pose to the command of that frame, of the next frame, and so on."""
    offsets: Numbers
    """The distance from the pose to the command that remains at rest, as when an arm sags."""
    lags: Numbers
    """The frames by which the pose trails the commands."""
    state_low: Numbers
    state_high: Numbers
    """The range of each state column, in stored units."""
    drives: tuple[int, ...]
    """For each action column that is a delta or a velocity, the state column that it moves, or -1."""

    def fits(self, robot: Robot, horizon: int) -> bool:
        """Whether each list of a stored envelope has the right length, and each column that it names exists."""
        cells, states = len(robot.geometry.grid), robot.state_width
        return (
            all(len(each) == cells for each in (self.low, self.high, self.steps, self.offsets, self.lags, *self.leads))
            and (len(self.center), len(self.leads)) == (len(robot.geometry.origin), horizon)
            and len(self.state_low) == len(self.state_high) == states
            and len(self.drives) == robot.space.width
            and all(-1 <= column < states for column in self.drives)
            and min(self.lags) >= 0
        )


def fit_envelope(robot: Robot, episodes: Sequence[Episode], horizon: int, older: Envelope | None = None) -> Envelope:
    """The envelope of episodes without spikes. It includes an `older` one, that of the policy which is fine-tuned."""
    geometry, sample = robot.geometry, even_sample(episodes)
    center = np.array([older.center]) if older else _center(robot, sample)
    lows, highs, steps, leads = [], [], [], []
    for episode in episodes:
        commands, poses = _commands_and_poses(robot, episode)
        vectors = geometry.between(center, commands)
        lows.append(vectors.min(axis=0))
        highs.append(vectors.max(axis=0))
        steps.append(_largest_distance(robot, commands, commands, 1))
        leads.append([_largest_distance(robot, poses, commands, frames) for frames in range(horizon)])
    low = np.min(lows, axis=0)
    high = np.max(highs, axis=0)
    step = robust_max(np.array(steps))
    lead = np.maximum.accumulate(robust_max(np.array(leads)))
    state_low = np.min([np.min(states_of(episode), axis=0) for episode in episodes], axis=0)
    state_high = np.max([np.max(states_of(episode), axis=0) for episode in episodes], axis=0)
    if older:
        low = np.minimum(low, older.low)
        state_low = np.minimum(state_low, older.state_low)
        high = np.maximum(high, older.high)
        state_high = np.maximum(state_high, older.state_high)
        step = np.maximum(step, older.steps)
        lead = np.maximum(lead, older.leads)
    lags, offsets = _tracking(robot, sample)
    return Envelope(
        center=as_numbers(center[0]),
        low=as_numbers(low),
        high=as_numbers(high),
        steps=as_numbers(step),
        leads=tuple(map(as_numbers, lead)),
        offsets=as_numbers(offsets),
        lags=as_numbers(lags),
        state_low=as_numbers(state_low),
        state_high=as_numbers(state_high),
        drives=_drives(robot, sample),
    )


def robust_max(largest: Floats) -> Floats:
    """The maximum over axis 0, which has each episode's own, without a glitch that only one in fifty episodes has.

    A glitch is ten times the maximum of the other episodes. Quantiles of frames would not do: a gripper moves in
    very few of them.
    """
    if len(largest) < 5:
        return largest.max(axis=0)
    others = np.sort(largest, axis=0)[-1 - max(1, len(largest) // 50)]
    return np.where((largest <= 10 * others) | (others == 0), largest, 0).max(axis=0)


def as_numbers(values: Floats) -> Numbers:
    return tuple(values.tolist())


def _commands_and_poses(robot: Robot, episode: Episode) -> tuple[Floats, Floats]:
    actions = np.asarray(episode.actions)
    return robot.points(actions), robot.points(robot.with_pose(actions, states_of(episode)))


def _center(robot: Robot, episodes: Sequence[Episode]) -> Floats:
    """The mean of the commands. For angles and rotations that takes a few iterations (the Karcher mean)."""
    commands = robot.points(np.concatenate([episode.actions for episode in episodes]))
    center = commands[:1]
    for _ in range(3):
        center = robot.geometry.moved(center, robot.geometry.between(center, commands).mean(axis=0, keepdims=True))
    return center


def _largest_distance(robot: Robot, starts: Floats, ends: Floats, frames: int) -> Floats:
    """For each cell, the largest distance from a point of `starts` to the point of `ends` that many frames later."""
    count = max(0, len(starts) - frames)
    return np.abs(robot.geometry.between(starts[:count], ends[frames:])).max(axis=0, initial=0)


def _tracking(robot: Robot, episodes: Sequence[Episode]) -> tuple[Floats, Floats]:
    """Fit each cell's lag and offset: a command leads the pose by (1 + lag) steps of the pose, plus the offset."""
    geometry, all_gaps, all_steps = robot.geometry, [], []
    for episode in episodes:
        commands, poses = _commands_and_poses(robot, episode)
        all_gaps.append(_window_means(geometry.between(poses[:-1], commands[:-1])))
        all_steps.append(_window_means(geometry.between(poses[:-1], poses[1:])))
    gaps, steps = (np.concatenate(each) * robot.measured_cells for each in (all_gaps, all_steps))
    if not len(gaps):
        return np.zeros(len(geometry.grid)), np.zeros(len(geometry.grid))
    # At a constant speed any lag fits with some offset, so an offset has a small cost too.
    rests = (gaps - (1 + lag) * steps for lag in _LAGS)
    lags = _LAGS[np.argmin([rest.var(axis=0) + 0.1 * rest.mean(axis=0) ** 2 for rest in rests], axis=0)]
    return lags, (gaps - (1 + lags) * steps).mean(axis=0)


def _drives(robot: Robot, episodes: Sequence[Episode]) -> tuple[int, ...]:
    actions = np.concatenate([_window_means(episode.actions[:-1]) for episode in episodes])
    changes = np.concatenate([_window_means(np.diff(states_of(episode), axis=0)) for episode in episodes])
    drives = [-1] * robot.space.width
    if len(actions) < 20 or not robot.state_width:
        return tuple(drives)
    # The cosine is a correlation without centring: no command must mean no motion.
    actions, changes = (each / (np.linalg.norm(each, axis=0) + 1e-30) for each in (actions, changes))
    cosines = actions.T @ changes
    for component in robot.space.components:
        for column in component.columns:
            if component.kind == "linear" and component.mode != "absolute" and cosines[column].max() > _DRIVES:
                drives[column] = int(cosines[column].argmax())
    return tuple(drives)


def _window_means(rows: Floats) -> Floats:
    count = len(rows) // _WINDOW
    return rows[: count * _WINDOW].reshape(count, _WINDOW, rows.shape[1]).mean(axis=1)
