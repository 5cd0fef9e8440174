"""Closed-loop evaluation: rollouts of a policy in a Gymnasium environment, on seeded episodes."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.inference.policy.asynchronous import AsyncPolicy, WithoutPrefixes, set_asynchronous_ended
from tokenloom.inference.policy.environments import as_batch, env_action, has_finite_state, make_env, named_tasks
from tokenloom.inference.policy.policy import Policy, set_ended
from tokenloom.inference.policy.video import record_video

log = logging.getLogger(__name__)

_GROUP = 10  # The episodes in a batch. It is fixed, since the batch size can change the bits of a policy's output.
_RECORDED = 4  # The episodes in a video.


class Actor(Protocol):
    """What a rollout needs of a policy."""

    @property
    def reset(self) -> Callable[..., object]:
        """Called as `reset(seed=[one for each row], **reset_options)` before each batch of episodes."""

    def act(self, states: Any, /) -> Any:
        """(N, S) states to (N, D) actions. An actor that has `cameras` gets a dict of "state" and the images."""


@dataclass(frozen=True)
class Outcome:
    """The result of one episode."""

    seed: int
    score: float  # The episode's best reward.
    success: bool | None  # Whether any step succeeded, or None if the environment never reported it.
    steps: int


@dataclass(frozen=True)
class Rollout:
    """The means over episodes and their standard errors, which are None for a single episode."""

    score: float  # The mean of each episode's best reward.
    score_error: float | None
    success_rate: float | None  # None if the environment reports no success.
    success_error: float | None
    episodes: int
    scores: tuple[float, ...]  # Each episode's score, in the order of the seeds.


def rollout(
    policy: Actor,
    env: str,
    *,
    episodes: int = 50,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    delay: int = 0,
    prefixes: bool = True,
    **reset_options: Any,
) -> Rollout:
    """Score a policy on the episodes with the seeds `seed`, `seed + 1`, ...

    `env` is a Gymnasium id or "module:Id", and `options` go to `gymnasium.make`. `max_steps` replaces the
    registered time limit. `video`, a .gif or .mp4 file, shows the first episodes side by side.
    `reset_options` go to the policy's `reset`. Without a `task`, a `Policy` takes the one that an observation names.

    With a `delay`, each chunk of a `Policy` arrives that many frames after its observation, as with `AsyncPolicy`.
    Without `prefixes`, it is then planned in ignorance of the frames that run meanwhile.
    """
    require(hasattr(policy, "act"), f"A rollout needs a policy, such as `load` gives, and not {policy!r:.60}.")
    require_integer("delay", delay, 0)
    require(delay or prefixes, "Without a delay there are no prefixes to leave out.")
    if delay:
        if not isinstance(policy, Policy):
            raise InputError("A delay can be simulated only for a policy that `load` gives.")
        policy = (AsyncPolicy if prefixes else WithoutPrefixes)(policy, delay)
    outcomes: list[Outcome] = []
    for seeds in groups(seed, episodes):
        own = dict(reset_options)
        if isinstance(tasks := own.get("task"), list | tuple) and len(tasks) == episodes:
            own["task"] = tasks[len(outcomes) : len(outcomes) + len(seeds)]
        outcomes += run_group(policy, env, seeds, options, max_steps, None if outcomes else video, **own)
    return summarize(outcomes)


def groups(seed: int, episodes: int) -> list[range]:
    """The seeds of a rollout, cut into the batches that `run_group` takes."""
    require_integer("seed", seed, 0)
    require_integer("episodes", episodes)
    seeds = range(seed, seed + episodes)
    return [seeds[start : start + _GROUP] for start in range(0, episodes, _GROUP)]


def run_group(
    policy: Actor,
    env: str,
    seeds: Sequence[int],
    options: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    **reset_options: Any,
) -> list[Outcome]:
    """Run an episode for each seed, in lockstep as one batch. A finished row repeats its last observation."""
    with ExitStack() as stack:
        recorded = 0 if video is None else _RECORDED
        envs = [
            stack.enter_context(make_env(env, seed, options, max_steps, render=row < recorded))
            for row, seed in enumerate(seeds)
        ]
        observations = [each.reset(seed=seed)[0] for each, seed in zip(envs, seeds, strict=True)]
        sees = bool(getattr(policy, "cameras", None))
        record_step = None if video is None else stack.enter_context(record_video(Path(video), envs[:recorded]))
        policy.reset(seed=list(seeds), **reset_options)
        task = reset_options.get("task")
        _warn_of_other_tasks(task, named_tasks(observations))
        takes_tasks = task is None and isinstance(policy, Policy | AsyncPolicy)
        scores = [-math.inf] * len(envs)
        successes: list[bool | None] = [None] * len(envs)
        lengths: dict[int, int] = {}  # The steps of each row that has finished.
        for step in count(1):
            batch = as_batch(observations, sees)
            if takes_tasks:
                batch = (batch if sees else {"state": batch}) | {"task": named_tasks(observations)}
            actions = np.asarray(policy.act(batch))
            for row, each in enumerate(envs):
                if row in lengths:
                    continue
                action = env_action(actions[row], each.action_space)
                observation, reward, terminated, truncated, info = each.step(action)
                # A simulator that has diverged ends its episode, and the others go on.
                if not (terminated or truncated) or has_finite_state(observation, sees):
                    observations[row] = observation
                scores[row] = max(scores[row], float(reward))
                if reports := [info[key] for key in ("is_success", "success") if key in info]:
                    successes[row] = bool(successes[row]) or any(reports)
                if terminated or truncated:
                    lengths[row] = step
                    _set_ended(policy, row, True)
                    stack.callback(_set_ended, policy, row, False)  # The caller may go on driving the policy.
            if record_step:
                record_step(step, {row: length for row, length in lengths.items() if row < recorded})
            if len(lengths) == len(envs):
                break
    return [Outcome(seed, scores[row], successes[row], lengths[row]) for row, seed in enumerate(seeds)]


def _warn_of_other_tasks(task: Any, named: list[str | None]) -> None:
    if isinstance(task, str) and (others := [each for each in named if each not in (None, task)]):
        log.warning(
            f"In {len(others)} of {len(named)} episodes the environment names another task than the one given, such "
            f"as {others[0]!r:.200}. Give no task, and the policy follows the environment's."
        )


def _set_ended(policy: Actor, row: int, has_ended: bool) -> None:
    """A row that repeats its observation looks like a blocked arm, which is no intervention of a real episode."""
    if isinstance(policy, Policy):
        set_ended(policy, row, has_ended)
    elif isinstance(policy, AsyncPolicy):
        set_asynchronous_ended(policy, row, has_ended)


def summarize(outcomes: Iterable[Outcome]) -> Rollout:
    """Combine the outcomes of episodes. The result does not depend on their order."""
    ordered = sorted(outcomes, key=lambda outcome: outcome.seed)
    require(ordered, "There are no episodes to summarize.")
    scores = tuple(outcome.score for outcome in ordered)
    # Some environments mention success only when it happens, so silence beside a report is a failure.
    reported = any(outcome.success is not None for outcome in ordered)
    rate, error = _mean_and_error([bool(outcome.success) for outcome in ordered]) if reported else (None, None)
    return Rollout(*_mean_and_error(scores), rate, error, len(scores), scores)


def _mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    return float(np.mean(values)), error
