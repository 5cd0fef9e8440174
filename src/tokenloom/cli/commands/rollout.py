"""tokenloom rollout MODEL --env ID"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import tyro

from tokenloom.cli.parsing import parse, print_result
from tokenloom.core.errors import InputError, require


@dataclass(frozen=True)
class Arguments:
    """Run a policy in a Gymnasium environment. The score is the mean of each episode's best reward."""

    model: tyro.conf.Positional[str]
    """A run folder, a checkpoint, or its model/ folder."""
    env: str
    """A Gymnasium id such as gym_pusht/PushT-v0, or MODULE:ID to import the module that registers it."""
    episodes: int = 50
    seed: int = 0
    """The seed of the first episode. The others count up from it."""
    options: str = "{}"
    """A JSON object of arguments for gymnasium.make."""
    max_steps: int | None = None
    """The most steps in an episode. Default: the environment's time limit."""
    video: str | None = None
    """A .gif or .mp4 file, to show the first four episodes side by side."""
    task: str | None = None
    """The task text to give the policy."""
    command: tuple[float, ...] | None = None
    """The command in force before the first action, for a policy that cannot take it from the state."""
    robot: str | None = None
    """Which robot to drive, for a policy trained on several."""
    temperature: float | None = None
    """0 takes the likeliest token. Default: the one saved in the policy."""
    rule: str | None = None
    """Which checkpoint of a run: latest, best, step:N, epoch:N."""
    device: str | None = None
    """Where the policy runs, such as cpu or cuda."""
    json: bool = False
    """Print JSON, with each episode's score."""


def run(arguments: Sequence[str]) -> None:
    given = parse(Arguments, "rollout", arguments)
    options = _options(given.options)
    require(0 <= (given.temperature or 0) < float("inf"), "--temperature must be a finite number of at least 0.")
    from tokenloom.tasks.trained.load import load_policy
    from tokenloom.inference.policy.rollout import rollout

    policy = load_policy(given.model, rule=given.rule, device=given.device)
    if given.temperature is not None:
        policy.temperature = given.temperature
    reset = {name: value for name in ("task", "command", "robot") if (value := getattr(given, name)) is not None}
    result = rollout(
        policy,
        given.env,
        episodes=given.episodes,
        seed=given.seed,
        options=options,
        max_steps=given.max_steps,
        video=given.video,
        **reset,
    )
    shown = {name: value for name, value in asdict(result).items() if name != "scores" and value is not None}
    print_result(asdict(result) if given.json else shown, given.json)


def _options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise InputError(f"""--options must be a JSON object, such as '{{"env_name": "reach-v3"}}', not {text!r}.""")
    return options
