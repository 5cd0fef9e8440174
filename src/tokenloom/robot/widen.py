"""Widening a trained policy's processor for new episodes, in ways that leave what the policy has learned in place.

On the data that the processor was fitted to, nothing changes that the weights depend on.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tokenloom.actions.coder import FittedSpace
from tokenloom.actions.fit.tolerances import default_tolerances
from tokenloom.actions.space import ActionSpace, per_column
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.modalities.task import tasks_of
from tokenloom.robot.processor import Processor
from tokenloom.robot.statistics import fit_statistics
from tokenloom.sources.robot.episodes import Episode

log = logging.getLogger(__name__)

_STILL = 20  # A column was still if it now moves this many times as far.


def widen_processor(processor: Processor, training: Mapping[str, Sequence[Episode]]) -> Processor:
    """`training` has the episodes of some of the processor's robots, by name, without spikes."""
    robots = list(processor.robots)
    statistics = list(processor.statistics)
    codec = processor.codec
    for number, older in enumerate(processor.robots):
        if episodes := training.get(older.name):
            robot = robots[number] = replace(
                older,
                space=_space(processor, number, episodes),
                action_names=older.action_names or episodes[0].action_names,
                state_names=older.state_names or episodes[0].state_names,
            )
            spaces = (
                FittedSpace(robot.space, each.fps) if each.space == older.space else each for each in codec.spaces
            )
            codec = replace(codec, spaces=tuple(spaces))
            # Of an estimated envelope only the ranges are worth keeping. Its leads are generous guesses.
            envelope = processor.envelopes[number]
            if statistics[number].envelope is None:
                envelope = replace(envelope, leads=tuple((0.0,) * len(row) for row in envelope.leads))
            before = replace(statistics[number], envelope=envelope)
            statistics[number] = fit_statistics(robot, episodes, codec, before)
    tasks = processor.tasks.widened({task for episodes in training.values() for task in tasks_of(episodes)})
    return Processor(processor.settings, codec, tuple(robots), tuple(statistics), tasks, processor.vision)


def _space(processor: Processor, number: int, episodes: Sequence[Episode]) -> ActionSpace:
    """The robot's space, in which a column that used to be still has a new automatic tolerance.

    The old one was a share of the column's noise, or arbitrary. The policy has learned nothing in its units.
    """
    robot, envelope = processor.robots[number], processor.envelopes[number]
    if not _has_automatic_tolerances(robot):
        return robot.space
    (component,) = robot.space.components
    old = np.array(per_column(component, "tolerance"))
    new = default_tolerances(e.actions for e in episodes)
    moves = np.ptp([extreme(e.actions, axis=0) for e in episodes for extreme in (np.min, np.max)], axis=0)
    was_still = moves > _STILL * np.subtract(envelope.high, envelope.low)
    if not was_still.any():
        return robot.space
    names = ", ".join(robot.column_name(column) for column in np.flatnonzero(was_still).tolist())
    log.info(f"These columns used to be still, and get a tolerance for their new range: {names}.")
    return replace(
        robot.space, components=(replace(component, tolerance=tuple(np.where(was_still, new, old).tolist())),)
    )


def _has_automatic_tolerances(robot: Robot) -> bool:
    first, width = robot.space.components[0], robot.space.width
    if robot.asked.tolerance or not isinstance(first.tolerance, tuple) or len(first.tolerance) != width:
        return False
    return robot.space == ActionSpace.vector(width, tolerance=first.tolerance, order=first.order, profile=robot.name)
