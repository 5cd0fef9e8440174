"""Running a policy in a Gymnasium environment, on seeded episodes."""

import importlib
import importlib.util
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, TokenloomError, import_extra, require, require_integer
from tokenloom.inference.policy.video import filming
from tokenloom.sources.robot.keys import STATES, matching

GROUP = 10  # Episodes in a batch. Fixed, since the size of a batch can change the bits of a policy's output.
FILMED = 4  # Episodes in a video.
_STATE_KEYS = (("observation", "desired_goal"), *STATES)


class Actor(Protocol):
    """What a rollout needs of a policy."""

    @property
    def reset(self) -> Callable[..., object]:
        """Called as `reset(seed=[one for each row], **reset_options)` before each batch of episodes."""

    def act(self, states: NDArray[np.float64], /) -> Any:
        """(N, S) states to (N, D) actions."""


@dataclass(frozen=True)
class Outcome:
    """One episode."""

    seed: int
    score: float  # its best reward
    success: bool | None  # at any step; None if the environment never said
    steps: int


@dataclass(frozen=True)
class Rollout:
    """Means over episodes, and their standard errors, which one episode does not have."""

    score: float  # the mean of each episode's best reward
    score_error: float | None
    success_rate: float | None  # None if the environment reports no success
    success_error: float | None
    episodes: int
    scores: tuple[float, ...]  # in the order of the seeds


def rollout(
    policy: Actor,
    env: str,
    *,
    episodes: int = 50,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    **reset_options: Any,
) -> Rollout:
    """Score a policy on the episodes with the seeds `seed`, `seed + 1`, ...

    `env` is a Gymnasium id or "module:Id", and `options` go to `gymnasium.make`. `max_steps` replaces the
    registered time limit. `video`, a .gif or .mp4 file, shows the first episodes side by side.
    `reset_options` go to the policy's `reset`.
    """
    outcomes: list[Outcome] = []
    for seeds in groups(seed, episodes):
        outcomes += run_group(policy, env, seeds, options, max_steps, None if outcomes else video, **reset_options)
    return summarize(outcomes)


def groups(seed: int, episodes: int) -> list[range]:
    """The seeds of a rollout, cut into the batches that `run_group` takes."""
    require_integer("seed", seed, 0)
    require_integer("episodes", episodes)
    seeds = range(seed, seed + episodes)
    return [seeds[start : start + GROUP] for start in range(0, episodes, GROUP)]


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
        filmed = 0 if video is None else FILMED
        envs = [
            stack.enter_context(make_env(env, seed, options, max_steps, render=row < filmed))
            for row, seed in enumerate(seeds)
        ]
        states = [_state(each.reset(seed=seed)[0]) for each, seed in zip(envs, seeds, strict=True)]
        film = None if video is None else stack.enter_context(filming(Path(video), envs[:filmed]))
        policy.reset(seed=list(seeds), **reset_options)
        scores = [-math.inf] * len(envs)
        successes: list[bool | None] = [None] * len(envs)
        lengths: dict[int, int] = {}  # of the finished rows
        for step in count(1):
            actions = np.asarray(policy.act(np.stack(states)))
            for row, each in enumerate(envs):
                if row in lengths:
                    continue
                observation, reward, terminated, truncated, info = each.step(_action(actions[row], each.action_space))
                states[row], scores[row] = _state(observation), max(scores[row], float(reward))
                if said := [info[key] for key in ("is_success", "success") if key in info]:
                    successes[row] = bool(successes[row]) or any(said)
                if terminated or truncated:
                    lengths[row] = step
            if film:
                film(step, {row: length for row, length in lengths.items() if row < filmed})
            if len(lengths) == len(envs):
                break
    return [Outcome(seed, scores[row], successes[row], lengths[row]) for row, seed in enumerate(seeds)]


def summarize(outcomes: Iterable[Outcome]) -> Rollout:
    """The result does not depend on the order of the outcomes."""
    ordered = sorted(outcomes, key=lambda outcome: outcome.seed)
    require(ordered, "There are no episodes to summarize.")
    scores = tuple(outcome.score for outcome in ordered)
    # Some environments mention success only when it happens, so silence beside a report is a failure.
    reported = any(outcome.success is not None for outcome in ordered)
    rate, error = _mean_and_error([bool(outcome.success) for outcome in ordered]) if reported else (None, None)
    return Rollout(*_mean_and_error(scores), rate, error, len(scores), scores)


def make_env(
    env: str, seed: int, options: Mapping[str, Any] | None = None, max_steps: int | None = None, *, render: bool = False
) -> Any:
    """An environment for one episode, to be started with `reset(seed=seed)`.

    Some environments, such as Meta-World's, draw their goals when they are built and ignore the seed of `reset`.
    So each episode gets a new one, and a constructor that has a `seed` parameter is given the episode's.
    """
    gymnasium = import_extra("gymnasium", "sim", "A rollout")
    settings = {"disable_env_checker": True, **(options or {})}
    require("seed" not in settings, "Each episode has its own seed. Take seed out of the options, and use --seed.")
    if max_steps is not None:
        require_integer("max_steps", max_steps)
        settings["max_episode_steps"] = max_steps
    if render:
        settings["render_mode"] = "rgb_array"
    try:
        name = _register(env, gymnasium.registry)
        # An id without a version stands for its latest one.
        versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
        spec = gymnasium.spec(name) if name in gymnasium.registry or not versions else versions[-1]
        create = spec.entry_point
        create = gymnasium.envs.registration.load_env_creator(create) if isinstance(create, str) else create
        if create and "seed" in inspect.signature(create).parameters:
            settings["seed"] = seed
        made = gymnasium.make(spec.id, **settings)
    except TokenloomError:
        raise
    except Exception as error:  # Environments refuse their options with errors of every type.
        wanted = (f" with the options {dict(options)}" if options else "") + (" to render a video" if render else "")
        cause = str(error).partition(" was raised from the environment creator")[0]
        raise InputError(f"Cannot make the environment {env}{wanted}: {type(error).__name__}: {cause}") from error
    if made.spec is None or made.spec.max_episode_steps is None:
        made.close()
        raise InputError(f"{env} declares no time limit, so an episode might never end. Set one with --max-steps.")
    return made


def _register(env: str, registry: Mapping[str, Any]) -> str:
    """Import the package that registers `env`, and give the id without its "module:"."""
    module, _, name = env.rpartition(":")
    namespace = name.rpartition("/")[0]
    if module:
        importlib.import_module(module)
    elif namespace and not any(spec.namespace == namespace for spec in registry.values()):
        package = namespace.lower().replace("-", "")
        if package in ("gym_pusht", "metaworld"):
            import_extra(package, "sim", env)
        elif found := [each for each in (namespace, package) if importlib.util.find_spec(each)]:
            importlib.import_module(found[0])
        else:
            raise InputError(f"No package is known to register {env}. Install it, and name it as MODULE:{env}.")
    return name


def _state(observation: Any) -> NDArray[np.float64]:
    """(S,) numbers. A dictionary is read by the keys that a recording would be read by."""
    parts = [observation]
    if isinstance(observation, Mapping):
        layouts = ([matching(pattern, observation) for pattern in layout] for layout in _STATE_KEYS)
        parts = [observation[key] for keys in next(filter(all, layouts), []) for key in keys]
        if not parts:
            raise InputError(
                f"The environment's observation has the keys {', '.join(observation)}, and none is clearly the state."
                ' Choose --options that give a vector, or wrap the environment to give a key "state".'
            )
    try:
        arrays = [np.asarray(part, dtype=np.float64) for part in parts]
    except (TypeError, ValueError):
        raise InputError("The environment's state is not an array of numbers. Wrap it to give one.") from None
    require(
        all(array.ndim < 3 for array in arrays),
        "The environment gives images, and policies see only state. Choose --options that give a vector.",
    )
    return np.concatenate([array.ravel() for array in arrays])


def _action(action: NDArray[Any], space: Any) -> Any:
    """The member of `space` that is nearest to a policy's (D,) action."""
    from gymnasium.spaces import Box, Discrete

    if not isinstance(space, Box | Discrete):
        raise InputError(f"Rollouts need Box or Discrete actions, and this environment takes {space}.")
    if action.size != (width := math.prod(space.shape or ())):
        raise InputError(
            f"The policy gives {action.size} numbers an action, and the environment takes {width}."
            " Use the environment that its data came from."
        )
    require(np.isfinite(action).all(), "The policy gave an action that is not finite.")
    if isinstance(space, Discrete):
        return int(np.clip(round(action.item()), space.start, space.start + space.n - 1))
    action = action.round() if np.issubdtype(space.low.dtype, np.integer) else action
    return np.clip(action.reshape(space.shape), space.low, space.high).astype(space.dtype)


def _mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    return float(np.mean(values)), error
