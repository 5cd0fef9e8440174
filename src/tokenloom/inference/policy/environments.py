"""Gymnasium environments: making one for a seeded episode, and converting its observations and actions."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError, TokenloomError, import_extra, require, require_integer
from tokenloom.robot.observation import read_observation, state_keys, task_of


def make_env(
    env: str, seed: int, options: Mapping[str, Any] | None = None, max_steps: int | None = None, *, render: bool = False
) -> Any:
    """An environment for one episode, to be started with `reset(seed=seed)`.

    Some environments, such as Meta-World's, draw their goals when they are built and ignore the seed of `reset`.
    So each episode gets a new one, and a constructor that has a `seed` parameter is given the episode's.
    """
    gymnasium = import_extra("gymnasium", "sim", "A rollout")
    require(isinstance(env, str), 'Each episode makes its own environment, so give its id, such as "module:Arm-v0".')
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
        found = module in sys.modules or importlib.util.find_spec(module.partition(".")[0])
        require(found, f"No module named {module!r} is found for {env}. Install it, or put its folder in PYTHONPATH.")
        importlib.import_module(module)
    elif namespace and not any(spec.namespace == namespace for spec in registry.values()):
        package = namespace.lower().replace("-", "")
        if package in ("gym_pusht", "metaworld"):
            import_extra(package, "sim", env)
        elif installed := [each for each in (namespace, package) if importlib.util.find_spec(each)]:
            importlib.import_module(installed[0])
        else:
            raise InputError(f"No package is known to register {env}. Install it, and name it as MODULE:{env}.")
    return name


def as_batch(observations: Sequence[Any], sees: bool) -> Any:
    """Environments' observations as one batch: their states (N, S), or for a policy that `sees`, a dict."""
    if not sees:
        return np.stack([_state_vector(observation) for observation in observations])
    rows = [read_observation(observation, sees) for observation in observations]
    require(rows[0].images, "The policy needs cameras, and the environment gives no images. Choose --options that do.")
    images = {key: np.stack([row.images[key] for row in rows]) for key in rows[0].images}
    return {"state": np.stack([row.states.ravel() for row in rows]), **images}


def has_finite_state(observation: Any, sees: bool) -> bool:
    return bool(np.isfinite(read_observation(observation, sees).states if sees else _state_vector(observation)).all())


def named_tasks(observations: Sequence[Any]) -> list[str | None]:
    """The task that each environment's observation names, if it has one in words."""
    tasks = [task_of(each) if isinstance(each, Mapping) else None for each in observations]
    return [task if isinstance(task, str) else None for task in tasks]


def _state_vector(observation: Any) -> np.ndarray:
    """An environment's observation as one flat state, (S,)."""
    parts = [observation[key] for key in state_keys(observation)] if isinstance(observation, Mapping) else [observation]
    try:
        arrays = [np.asarray(part, np.float64) for part in parts]
    except (TypeError, ValueError):
        raise InputError("The environment's state is not an array of numbers. Wrap it to give one.") from None
    if any(array.ndim > 2 for array in arrays):
        raise InputError("The environment gives images, and this policy has no cameras. Choose --options for a vector.")
    return np.concatenate([array.ravel() for array in arrays])


def env_action(action: np.ndarray, space: Any) -> Any:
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
