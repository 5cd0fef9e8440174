"""Fitting a processor to training episodes: each robot's embodiment, the action tokenizer, and the normalization."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.fit.api import fit_codec
from tokenloom.actions.fit.episodes import checked_episodes
from tokenloom.actions.fit.tolerances import plain_space
from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.presets import PRESETS
from tokenloom.actions.space import ActionSpace, arms_of, as_space, per_column
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require, suggest
from tokenloom.core.settings import fill, to_dict
from tokenloom.robot.chunks import episode_chunks, states_of, stride_for
from tokenloom.robot.config import Column, PolicyConfig, RobotConfig, may_change
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.modalities.task import TaskVocabulary, tasks_of
from tokenloom.robot.processor import Processor
from tokenloom.robot.record import PolicySettings
from tokenloom.robot.statistics import fit_statistics
from tokenloom.sources.robot.episodes import Episode

log = logging.getLogger(__name__)

_DEFAULTS = {"history": 2, "motion_embeddings": True, "cursor": True, "noise": 0.005, "smooth": True}
_TRACKING = 0.4  # A nameless state column matches an action if they differ by less than this share of its spread.


def fit_processor(training: Sequence[tuple[RobotConfig, Sequence[Episode]]], config: PolicyConfig) -> Processor:
    """Resolve a policy's settings, and fit its processor to each robot's settings and training episodes.

    Each robot must have a name, and each episode must have states, if only of width 0.
    """
    fitted = [(_embodiment(given, episodes), episodes) for given, episodes in training]
    robots = tuple(robot for robot, _ in fitted)
    profiles = {arm.profile for robot in robots for arm in arms_of(robot.space)}
    horizon = config.horizon or max(16, *(round((robot.settings.fps or 0) / 2) for robot in robots))
    defaults = {"horizon": horizon, "execute": ceil_div(horizon, 2), "vocab_size": 1024 * len(profiles)}
    # Most joints of a real arm move less than a grid unit a frame, so each one's likeliest step is none. A low
    # temperature then never lets the arm start.
    temperature = {"temperature": 0.8 if any(robot.space.width > 4 for robot in robots) else 0.2}
    settings = PolicySettings(**(_DEFAULTS | defaults | temperature | to_dict(config)))
    log.info("Fitting the action codec.")
    records = (record for robot, episodes in fitted for record in _sampled_chunks(robot, episodes, horizon))
    spec, _ = fit_codec(checked_episodes(records, None, {}, bootstrap=False), horizon, settings.vocab_size)
    statistics = tuple(fit_statistics(robot, episodes, spec) for robot, episodes in fitted)
    tasks = TaskVocabulary.fit({task for _, episodes in fitted for task in tasks_of(episodes)})
    return Processor(settings, spec, robots, statistics, tasks)


def check_episode(robot: Robot, episode: Episode) -> None:
    """Refuse, by name, an episode that the robot's action space cannot encode."""
    found = (episode.actions.shape[1], states_of(episode).shape[1])
    wanted = (robot.space.width, robot.state_width)
    counts = "{} action and {} state columns".format
    require(found == wanted, f"{episode.name} has {counts(*found)}, but {robot.name!r} has {counts(*wanted)}.")
    offsets = offsets_of([len(episode.actions)])
    start = robot.geometry.origin[None]
    robot.geometry.path(np.asarray(episode.actions), offsets, start, [(episode.name, 0)])  # This refuses bad values.


def check_space(space: ActionSpace, episode: Episode) -> None:
    width = episode.actions.shape[1]
    require(space.width == width, f"{episode.name} has {width} action columns, and robot.space has {space.width}.")


def disagreements(robot: Robot, given: RobotConfig) -> list[str]:
    """A line for each setting in `given` that differs from the one that the robot was fitted with."""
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


def _sampled_chunks(robot: Robot, episodes: Sequence[Episode], horizon: int) -> Iterator[dict[str, Any]]:
    """An even sample of the action chunks, as records to fit a codec to."""
    stride = stride_for(episodes, horizon * robot.space.width)
    for number, episode in enumerate(episodes):
        first = number % min(stride, len(episode.actions))
        for chunks, boundary in episode_chunks(robot, episode, horizon, first, stride):
            yield {"actions": chunks, "action_space": robot.space, "fps": robot.settings.fps, **boundary}


def _embodiment(given: RobotConfig, episodes: Sequence[Episode]) -> Robot:
    """Resolve a robot's settings against its episodes, and check each of those."""
    width = states_of(episodes[0]).shape[1]
    names = episodes[0].state_names or ()

    def number(column: Column) -> int:
        if isinstance(column, str):
            advice = suggest(column, names) if names else "Use numbers."
            require(column in names, f"There is no state column {column!r}. {advice}")
            return names.index(column)
        require(0 <= column < width, f"There is no state column {column}: the states have {width}.")
        return column

    space = _space(given, episodes)
    settings = replace(
        fill(given, fps=episodes[0].fps),
        space=None,
        anchor=tuple(-1 if column == -1 else number(column) for column in given.anchor),
        angles=tuple(map(number, given.angles)),
        offsets=tuple(tuple(map(number, pair)) for pair in given.offsets),
    )
    if settings.anchor:
        require(space.needs_state, "robot.anchor is for absolute actions, and this space has none.")
        require(len(settings.anchor) == space.width, f"robot.anchor needs a column for each of {space.width} actions.")
    named = {column: int(source) for column, source in enumerate(settings.anchor) if source != -1}
    matching = tuple(named.get(column, found) for column, found in enumerate(_matching(space, episodes)))
    robot = Robot(settings, replace(given, space=None), space, width, matching, episodes[0].action_names, names or None)
    for episode in episodes:
        check_episode(robot, episode)
    return robot


def _space(given: RobotConfig, episodes: Sequence[Episode]) -> ActionSpace:
    space = as_space(given.space or plain_space(iter(episodes), given.tolerance, given.name, "--robot."))
    check_space(space, episodes[0])
    return space if given.order is None else space.with_order(given.order)


def _matching(space: ActionSpace, episodes: Sequence[Episode]) -> list[int]:
    """For each action column, the state column of that name, or else the one in its place if that tracks it, or -1."""
    first = episodes[0]
    stride = stride_for(episodes, episodes[0].actions.shape[1])
    shared = min(first.actions.shape[1], states_of(first).shape[1])
    actions = np.concatenate([episode.actions[::stride, :shared] for episode in episodes])
    gaps = np.concatenate([states_of(episode)[::stride, :shared] for episode in episodes]) - actions
    for c in space.components:  # An angle and its state may lie on either side of the place where they wrap.
        for column, scale in zip(c.columns, per_column(c, "scale"), strict=True):
            if column < shared and (c.kind == "angle" or c.format == "euler"):
                turn = 2 * math.pi / scale
                gaps[:, column] -= turn * np.rint(gaps[:, column] / turn)
    close = _tracks(actions, gaps)
    places = {name: place for place, name in enumerate(first.state_names or ())}
    names = first.action_names or [""] * first.actions.shape[1]
    return [places.get(name, i if i < shared and close[i] else -1) for i, name in enumerate(names)]


def _tracks(actions: Floats, gaps: Floats) -> NDArray[np.bool_]:
    """For each column, whether a state that differs from the actions by `gaps` measures what they command."""
    distance = np.sqrt(np.square(gaps).mean(axis=0))
    spread = actions.std(axis=0)
    states = actions + gaps
    close = distance <= _TRACKING * spread + 1e-9
    if not (moving := close & (spread > 1e-9)).any():
        return close
    # Beside joints that clearly do, so does a gripper that stops at what it holds, and a joint that hardly moves.
    covariance = ((actions - actions.mean(axis=0)) * states).mean(axis=0)
    grips = (distance <= spread) & (covariance > 0.8 * spread * states.std(axis=0))
    return close | grips | (distance <= 0.1 * np.median(spread[moving]))
