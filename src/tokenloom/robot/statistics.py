"""The statistics of a robot's training episodes, which are stored with a policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.actions.coder import CodecSpec, Coder
from tokenloom.actions.kernels.motion import LINEAR, Floats
from tokenloom.actions.space import per_column
from tokenloom.robot.chunks import episode_chunks, states_of, stride_for
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.envelope import Envelope, as_numbers, fit_envelope, robust_max
from tokenloom.robot.normalize import Normalizer
from tokenloom.sources.robot.episodes import Episode

_USUAL_LAG = 3.0  # The frames by which real arms trail their commands.
_USUAL_LEAD = 6  # Their commands lead them by at most about this many of the largest steps.
_TAILS = 1.2  # A column's range is about this much wider than its middle 99%.


@dataclass(frozen=True)
class Statistics:
    readings: Normalizer
    """Normalizes the state, as `Robot.readings` gives it."""
    changes: Normalizer
    """Normalizes the change of the normalized state since the frame before."""
    points: Normalizer
    """Normalizes the point that an action chunk has reached."""
    max_step: tuple[float, ...]
    """For each action column, the largest step that constrained decoding allows, in physical units."""
    max_tokens: int
    """The most tokens that a training chunk has, and so the budget of a sampled one."""
    envelope: Envelope | None = None
    """An older policy was stored without one. `estimated_envelope` stands in for it."""


def fit_statistics(
    robot: Robot, episodes: Sequence[Episode], spec: CodecSpec, older: Statistics | None = None
) -> Statistics:
    """Fit the normalizers on a sample of the frames, and the limits on all of them, or widen `older` statistics."""
    coder = Coder(spec, robot.space, robot.settings.fps)
    geometry = robot.geometry
    stride = stride_for(episodes, robot.state_width + robot.space.width)
    anchors = []
    largest = np.zeros((len(episodes), len(geometry.grid)))
    max_tokens = 1
    for number, episode in enumerate(episodes):
        for chunks, boundary in episode_chunks(robot, episode, spec.horizon):
            offsets = spec.horizon * np.arange(len(chunks) + 1)
            start = geometry.initial_state(len(chunks), boundary)
            rows = chunks.reshape(offsets[-1], -1)
            steps = geometry.vectors(geometry.deltas(geometry.path(rows, offsets, start.points), offsets, start.points))
            largest[number] = np.maximum(largest[number], np.abs(steps).max(axis=0))
            anchors.append(start.points[::stride])
            _, id_offsets = coder.encode(rows, offsets, start.points.copy(), start.copy())
            max_tokens = max(max_tokens, int(np.diff(id_offsets).max()))
    max_step = _max_step(robot, robust_max(largest))

    now = np.concatenate([robot.readings(states_of(episode)[::stride]) for episode in episodes])
    earlier = (states_of(episode)[np.arange(-1, len(episode.actions) - 1, stride).clip(0)] for episode in episodes)
    readings = Normalizer.fit(now)
    points = Normalizer.fit(np.concatenate(anchors))
    if older:
        readings = older.readings.widened(readings)
        points = older.points.widened(points)
    moves = readings(now) - readings(np.concatenate([robot.readings(states) for states in earlier]))
    changes = Normalizer.fit(np.vstack([moves, -moves]))  # With both signs, standing still stays 0.
    if older:
        changes = older.changes.widened(changes, afresh=np.not_equal(readings.gains, older.readings.gains))
        max_step = np.maximum(max_step, older.max_step)
        max_tokens = max(max_tokens, older.max_tokens)
    envelope = fit_envelope(robot, episodes, spec.horizon, older.envelope if older else None)
    return Statistics(readings, changes, points, as_numbers(max_step), max_tokens, envelope)


def estimated_envelope(robot: Robot, statistics: Statistics, horizon: int) -> Envelope:
    """What the normalizers and the step limits say of the demonstrations. They hold no range for an angle."""
    geometry = robot.geometry
    steps = np.array(statistics.max_step)[robot.geometry.cell_columns]
    state_center, state_half = (each[: robot.state_width] for each in statistics.readings.extent())
    angles = list(map(int, robot.settings.angles))  # Only their sines and cosines were measured.
    state_center[angles], state_half[angles] = 0, 2 * math.pi
    point_center, point_half = statistics.points.extent()
    center = geometry.origin.copy()
    half = np.where(robot.anchored_cells, math.pi, steps)
    offsets, lead = np.zeros(len(steps)), _USUAL_LEAD * steps
    for kind, point, cell, _, relative in geometry.axes:
        if kind != LINEAR or relative:
            continue
        center[point], half[cell] = point_center[point], _TAILS * point_half[point]
        column = geometry.cell_columns[cell]
        if robot.settings.anchor and robot.settings.anchor[column] != -1:
            # These chunks began at the pose. So that is what was measured, and their first step was the lead.
            half[cell], lead[cell] = half[cell] + steps[cell], steps[cell]
        elif robot.matching[column] >= 0 and robot.matching[column] not in robot.settings.angles:
            # Where the commands spread further than the pose, they pressed on something, as a gripper's do.
            state, scale = robot.matching[column], robot.scales[column]
            offsets[cell] = center[point] - scale * state_center[state]
            lead[cell] += abs(offsets[cell]) + abs(point_half[point] - abs(scale) * state_half[state])
    return Envelope(
        center=as_numbers(center),
        low=as_numbers(-half),
        high=as_numbers(half),
        steps=as_numbers(steps),
        leads=tuple(as_numbers(lead + frames * steps) for frames in range(horizon)),
        offsets=as_numbers(offsets),
        lags=(_USUAL_LAG,) * len(steps),
        state_low=as_numbers(state_center - _TAILS * state_half),
        state_high=as_numbers(state_center + _TAILS * state_half),
        drives=(-1,) * robot.space.width,
    )


def _max_step(robot: Robot, largest: Floats) -> Floats:
    """The limit of each action column, from the largest step of each cell, with room for rounding to the grid."""
    max_step = np.zeros(robot.space.width)
    for c in robot.space.components:
        step = largest[robot.geometry.cells[c.name]]
        if c.kind == "rotation":  # Its limit is an angle, which all three cells add to.
            max_step[list(c.columns)] = step.max() * math.sqrt(3) + 3 * np.array(per_column(c, "tolerance"))
        elif c.kind != "level":
            max_step[list(c.columns)] = step + 2 * np.array(per_column(c, "tolerance"))
    return max_step
