"""What validation adds for a policy: its error in physical units, and its score in an environment."""

import json
from collections.abc import Callable
from typing import Any

from tokenloom.inference.policy.open_loop import chunk_errors
from tokenloom.inference.policy.policy import Policy
from tokenloom.inference.policy.rollout import groups, run_group, summarize
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor
from tokenloom.trainer.context import TrainContext
from tokenloom.trainer.validation import evaluating

_JUDGED_CHUNKS = 64


def start_judging(context: TrainContext) -> Callable[[TrainContext], dict[str, Any]]:
    """A mistake in the rollout's settings shows now, and not after the first tenth of the run."""
    if context.config.rollout.env:
        _roll_out(context, episodes=1, max_steps=1)
    return _judge


def _judge(context: TrainContext) -> dict[str, Any]:
    """The errors on some held-out chunks, and the rollouts that the settings ask for."""
    config, metrics = context.config.rollout, {}
    if context._progress.skipped:
        return {}
    if context.rank == 0:
        examples: Any = context._task.validation_examples
        with evaluating(context.model):
            errors = chunk_errors(*_parts(context), examples, _JUDGED_CHUNKS)
        metrics = {f"val_{name}": value for name, value in errors.items()}
    return metrics | (_roll_out(context, config.episodes, config.max_steps) if config.env else {})


def _roll_out(context: TrainContext, episodes: int, max_steps: int | None) -> dict[str, Any]:
    """The workers share the episodes in fixed groups, so their number cannot change the result."""
    config = context.config.rollout
    options: dict[str, Any] = {"task": config.task, "robot": config.robot, "command": config.command or None}
    with evaluating(context.model):
        policy, outcomes = Policy(*_parts(context)), []
        for seeds in groups(config.seed, episodes)[context.rank :: context.world_size]:
            outcomes += run_group(policy, config.env or "", seeds, json.loads(config.options), max_steps, **options)
    result = summarize(outcome for share in context._collectives.exchange(outcomes) for outcome in share)
    return {"rollout_score": result.score, "rollout_success": result.success_rate}


def _parts(context: TrainContext) -> tuple[PolicyNetwork, Processor]:
    assert isinstance(context.model, PolicyNetwork) and context._task.processor
    return context.model, context._task.processor
