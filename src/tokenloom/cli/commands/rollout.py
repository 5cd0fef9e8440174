"""tokenloom rollout MODEL --env ID"""

import json
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import tyro

from tokenloom.cli.policy_flags import PolicyFlags, load_options
from tokenloom.cli.shared import DeviceFlags, OutputFlags, print_result
from tokenloom.core.errors import InputError, require


@dataclass(frozen=True, kw_only=True)
class Arguments(PolicyFlags, OutputFlags, DeviceFlags):
    """Run a policy in a Gymnasium environment. The score is the mean of each episode's best reward."""

    env: str
    """The Gymnasium environment: an id such as gym_pusht/PushT-v0, or MODULE:ID to import its module first."""
    episodes: int = 50
    """The number of episodes to run."""
    seed: int = 0
    """The random seed of the first episode. The seeds of the other episodes count up from it."""
    options: str = "{}"
    """The keyword arguments of `gymnasium.make`, as a JSON object."""
    max_steps: int | None = None
    """The most steps in an episode. Default: the environment's time limit."""
    video: str | None = None
    """Record the first four episodes side by side in this .gif or .mp4 file."""
    task: str | None = None
    """The task instruction to give a policy that has learned several tasks. Default: the environment's."""
    command: tuple[float, ...] | None = None
    """The action in force before the first step, for a policy with absolute actions and no matching state columns."""
    execute: Annotated[int | None, tyro.conf.arg(aliases=["--policy.execute"])] = None
    """The frames of an action chunk that are executed before the policy plans again. Default: the policy's own."""
    delay: int = 0
    """Simulate slow inference: each chunk arrives this many frames after the observation that it was planned from."""
    no_prefixes: bool = False
    """With --delay, plan each chunk in ignorance of the actions that run meanwhile, for comparison."""


def run(arguments: Arguments) -> None:
    options = _parse_options(arguments.options)
    require(0 <= (arguments.temperature or 0) < float("inf"), "--temperature must be a finite number of at least 0.")
    from tokenloom.inference.policy.rollout import rollout
    from tokenloom.tasks.trained.load import load_policy

    acting = load_options(arguments) | {"execute": arguments.execute}
    policy = load_policy(arguments.model, rule=arguments.rule, device=arguments.device, **acting)
    # `rollout` passes the last two on to the policy's `reset`.
    names = ("episodes", "seed", "max_steps", "video", "delay", "task", "command")
    flags = {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}
    values = asdict(rollout(policy, arguments.env, options=options, prefixes=not arguments.no_prefixes, **flags))
    values["interventions"] = dict(policy.interventions)
    if not arguments.json:  # The score of each episode would flood the table.
        values |= {"scores": None, "interventions": values["interventions"] or "none"}
    print_result(values, arguments.json)


def _parse_options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise InputError(f"""--options must be a JSON object, such as '{{"env_name": "reach-v3"}}', not {text!r}.""")
    return options
