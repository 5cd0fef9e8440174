"""From a robot's training episodes to its space, its columns, its statistics, and the policy's codec."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.actions.codec import ActionCodec
from tokenloom.actions.geometry import BadValue, offsets_of
from tokenloom.actions.inputs import Context, located, starting_points
from tokenloom.actions.motion import Floats
from tokenloom.actions.presets import PRESETS
from tokenloom.actions.space import ActionSpace, arms_of, as_space, per_column
from tokenloom.actions.tolerances import assumptions, plain_space
from tokenloom.core.errors import require, suggest
from tokenloom.core.settings import fill, to_dict
from tokenloom.robot.config import Column, PolicyConfig, RobotConfig, may_change
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.features import Scaling, Statistics, readings
from tokenloom.robot.processor import Processor
from tokenloom.sources.robot.episodes import Episode
from tokenloom.text.fit import fit_bpe

log = logging.getLogger(__name__)

_SAMPLE_NUMBERS = 1 << 22  # The codec and the statistics are fitted on an even sample of about this size.
_BATCH_NUMBERS = 1 << 20
_TRACKING = 0.4  # A nameless state column matches an action if they differ by less than this share of its spread.


@dataclass(frozen=True)
class Fleet:
    """The episodes of one robot, from one or more data sets. Each has states, if only of width 0."""

    settings: RobotConfig
    training: Sequence[Episode]
    held_out: Sequence[Episode]


def fit_processor(fleets: Sequence[Fleet], settings: PolicyConfig) -> Processor:
    robots = tuple(_describe(fleet) for fleet in fleets)
    for robot, fleet in zip(robots, fleets, strict=True):
        for episode in (*fleet.training, *fleet.held_out):
            check(robot, episode)
    profiles = {arm.profile for robot in robots for arm in arms_of(robot.space)}
    horizon = settings.horizon or max(16, *(round((robot.settings.fps or 0) / 2) for robot in robots))
    usual = {"history": 2, "motion_embeddings": True, "cursor": True, "noise": 0.005, "temperature": 0.2}
    settings = fill(settings, horizon=horizon, execute=-(-horizon // 2), vocab_size=1024 * len(profiles), **usual)
    log.info("Fitting the action codec.")
    records = (
        {"actions": chunks, "action_space": robot.space, "fps": robot.settings.fps, **context}
        for robot, fleet in zip(robots, fleets, strict=True)
        for chunks, context in _sampled_chunks(robot, fleet.training, horizon)
    )
    codec = ActionCodec.fit(records, horizon=horizon, vocab_size=settings.vocab_size or 0)
    statistics = tuple(_statistics(robot, fleet.training, codec) for robot, fleet in zip(robots, fleets, strict=True))
    tasks = sorted({episode.task for fleet in fleets for episode in fleet.training})
    tokenizer = fit_bpe(2 * tasks, 1024) if len(tasks) > 1 else None  # Twice, so that each word may be a token.
    return Processor(settings, codec, robots, statistics, tokenizer)


def check(robot: Robot, episode: Episode) -> None:
    """Refuse an episode that the robot's space cannot encode, with its name."""
    found, wanted = (episode.actions.shape[1], _states(episode).shape[1]), (robot.space.width, robot.state_width)
    counts = "{} action and {} state columns".format
    require(found == wanted, f"{episode.name} has {counts(*found)}, but {robot.name!r} has {counts(*wanted)}.")
    try:
        robot.geometry.to_points(np.asarray(episode.actions))
    except BadValue as error:
        raise located(error, offsets_of([len(episode.actions)]), [(episode.name, 0)]) from None


def disagreements(robot: Robot, given: RobotConfig) -> list[str]:
    """A line for each given setting that the robot was not made with."""
    asked, stored = to_dict(given), to_dict(robot.asked)
    if given.space and (given.space in PRESETS or Path(given.space).is_file()):  # The file may have moved, or changed.
        space = as_space(given.space)
        same = (space if given.order is None else space.with_order(given.order)) == robot.space
        stored["space"] = given.space if same else "another"
    elif given.space:
        del asked["space"]
    return [
        f"robot.{name}: {stored.get(name) or 'unset'} -> {value}"
        for name, value in asked.items()
        if value and not may_change(RobotConfig, name) and stored.get(name) != value
    ]


def all_chunks(
    robot: Robot, episode: Episode, horizon: int, first: int = 0, stride: int = 1
) -> Iterator[tuple[Floats, Context]]:
    """The chunks of an episode and their context, in batches of bounded size."""
    frames = np.arange(first, len(episode.actions), stride)
    size = max(1, _BATCH_NUMBERS // (horizon * robot.space.width))
    for start in range(0, len(frames), size):
        yield robot.chunks(episode.actions, _states(episode), frames[start : start + size], horizon)


def _states(episode: Episode) -> Floats:
    assert episode.states is not None
    return episode.states


def _stride(episodes: Sequence[Episode], width: int) -> int:
    return math.ceil(sum(len(episode.actions) for episode in episodes) * max(1, width) / _SAMPLE_NUMBERS)


def _sampled_chunks(robot: Robot, episodes: Sequence[Episode], horizon: int) -> Iterator[tuple[Floats, Context]]:
    stride = _stride(episodes, horizon * robot.space.width)
    for number, episode in enumerate(episodes):
        yield from all_chunks(robot, episode, horizon, number % min(stride, len(episode.actions)), stride)


def _describe(fleet: Fleet) -> Robot:
    given, first = fleet.settings, fleet.training[0]
    width, names = _states(first).shape[1], first.state_names or ()

    def number(column: Column) -> int:
        if isinstance(column, str):
            require(
                column in names,
                f"There is no state column {column!r}. {suggest(column, names) if names else 'Use numbers.'}",
            )
            return names.index(column)
        require(0 <= column < width, f"There is no state column {column}: the states have {width}.")
        return column

    space = _space(fleet)
    settings = replace(
        fill(given, fps=first.fps),
        space=None,
        anchor=tuple(-1 if column == -1 else number(column) for column in given.anchor),
        angles=tuple(map(number, given.angles)),
        offsets=tuple(tuple(map(number, pair)) for pair in given.offsets),
    )
    if settings.anchor:
        require(space.needs_state, "robot.anchor is for absolute actions, and this space has none.")
        require(len(settings.anchor) == space.width, f"robot.anchor needs a column for each of {space.width} actions.")
    matching = _matching(fleet.training)
    for column, named in enumerate(settings.anchor):
        if named != -1:
            matching[column] = int(named)
    return Robot(settings, replace(given, space=None), space, width, tuple(matching))


def _space(fleet: Fleet) -> ActionSpace:
    given, first = fleet.settings, fleet.training[0]
    if given.space:
        space = as_space(given.space)
    elif given.tolerance:
        tolerance: Any = given.tolerance if len(given.tolerance) > 1 else given.tolerance[0]
        space = as_space(ActionSpace.vector(first.actions.shape[1], tolerance=tolerance, profile=given.name))
    else:
        space = plain_space((episode.actions for episode in fleet.training), given.name)
        log.info("%s --robot.tolerance or --robot.space changes that.", assumptions(space, first.action_names))
    width = first.actions.shape[1]
    require(space.width == width, f"{first.name} has {width} action columns, and robot.space has {space.width}.")
    return space if given.order is None else space.with_order(given.order)


def _matching(episodes: Sequence[Episode]) -> list[int]:
    """By name, or else the column in the same place if it follows the action closely."""
    first, stride = episodes[0], _stride(episodes, episodes[0].actions.shape[1])
    shared = min(first.actions.shape[1], _states(first).shape[1])
    actions = np.concatenate([episode.actions[::stride, :shared] for episode in episodes])
    gaps = np.concatenate([_states(episode)[::stride, :shared] for episode in episodes]) - actions
    close = np.sqrt(np.square(gaps).mean(axis=0)) <= _TRACKING * actions.std(axis=0) + 1e-9
    places = {name: place for place, name in enumerate(first.state_names or ())}
    names = first.action_names or [""] * first.actions.shape[1]
    return [places.get(name, i if i < shared and close[i] else -1) for i, name in enumerate(names)]


def _statistics(robot: Robot, episodes: Sequence[Episode], codec: ActionCodec) -> Statistics:
    """The scalings come from a sample of the frames, and the limits from all of them."""
    geometry, horizon, stride = robot.geometry, codec.horizon, _stride(episodes, robot.state_width + robot.space.width)
    before = np.concatenate(
        [readings(robot, _states(e)[np.arange(-1, len(e.actions) - 1, stride).clip(0)]) for e in episodes]
    )
    now = np.concatenate([readings(robot, _states(episode)[::stride]) for episode in episodes])
    scaling, anchors, longest = Scaling.of(now), [], 1
    largest = {c.name: np.zeros(1) for c in robot.space.components}
    for chunks, context in (batch for episode in episodes for batch in all_chunks(robot, episode, horizon)):
        offsets, starts = horizon * np.arange(len(chunks) + 1), starting_points(geometry, len(chunks), context)[0]
        path = geometry.path(chunks.reshape(offsets[-1], -1), offsets, starts)
        steps = np.abs(geometry.vectors(geometry.deltas(path, offsets, starts)))
        for c in robot.space.components:
            largest[c.name] = np.maximum(largest[c.name], steps[:, geometry.cells[c.name]].max(axis=0))
        anchors.append(starts[::stride])
        longest = max(longest, *map(len, codec.encode(chunks, space=robot.space, fps=robot.settings.fps, **context)))
    max_step = np.zeros(robot.space.width)
    for c in (c for c in robot.space.components if not c.levels):  # With room for rounding. A rotation's is an angle.
        step = largest[c.name].max() * math.sqrt(3) if c.format else largest[c.name]
        max_step[list(c.columns)] = step + (3 if c.format else 2) * np.array(per_column(c, "tolerance"))
    changes = scaling(now) - scaling(before)
    both_ways = Scaling.of(np.vstack([changes, -changes]))
    return Statistics(scaling, both_ways, Scaling.of(np.concatenate(anchors)), tuple(max_step.tolist()), longest)
