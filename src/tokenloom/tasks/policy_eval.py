"""What validation adds for a policy: its error in physical units, and its score in an environment."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenloom.actions.geometry import offsets_of
from tokenloom.core.seeds import derive_seed
from tokenloom.data.robot.dataset import RobotExamples
from tokenloom.inference.policy.action_sampler import Planner, Request
from tokenloom.inference.policy.policy import Policy
from tokenloom.inference.policy.rollout import groups, run_group, summarize
from tokenloom.models.policy import PolicyNetwork
from tokenloom.trainer.context import TrainContext
from tokenloom.trainer.validation import evaluating

_BATCH = _JUDGED_CHUNKS = 64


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
            errors = chunk_errors(_policy(context)._planner, examples, _JUDGED_CHUNKS)
        metrics = {f"val_{name}": value for name, value in errors.items()}
    return metrics | (_roll_out(context, config.episodes, config.max_steps) if config.env else {})


def _roll_out(context: TrainContext, episodes: int, max_steps: int | None) -> dict[str, Any]:
    """The workers share the episodes in fixed groups, so their number cannot change the result."""
    config = context.config.rollout
    options: dict[str, Any] = {"task": config.task, "robot": config.robot, "command": config.command or None}
    with evaluating(context.model):
        policy, outcomes = _policy(context), []
        for seeds in groups(config.seed, episodes)[context.rank :: context.world_size]:
            outcomes += run_group(policy, config.env or "", seeds, json.loads(config.options), max_steps, **options)
    result = summarize(outcome for share in context._collectives.exchange(outcomes) for outcome in share)
    return {"rollout_score": result.score, "rollout_success": result.success_rate}


def _policy(context: TrainContext) -> Policy:
    assert isinstance(context.model, PolicyNetwork) and context._task.processor
    return Policy(context.model, context._task.processor)


def chunk_errors(planner: Planner, examples: RobotExamples, count: int) -> dict[str, float]:
    """The RMS distance of sampled chunks from the demonstrated ones, by component, on evenly spread frames.

    "error/NAME" is the policy's, and "still/NAME" that of repeating the last command.
    """
    processor, squares = planner.processor, defaultdict(list)
    indices = np.unique(np.linspace(0, len(examples) - 1, min(count, len(examples))).astype(int)).tolist()
    for first in range(0, len(indices), _BATCH):
        moments = {index: examples.moment(index) for index in indices[first : first + _BATCH]}
        requests = [
            Request(m.robot, m.task, m.history, m.start, np.random.default_rng(derive_seed("error", index)))
            for index, m in moments.items()
        ]
        plans = planner.plan(requests, processor.settings.temperature or 0)
        for moment, plan in zip(moments.values(), plans, strict=True):
            robot, frames = processor.robots[moment.robot], len(moment.actions)
            held = robot.holding(moment.actions[0] if moment.previous is None else moment.previous)
            true, *guesses = (
                robot.geometry.path(np.array(rows), offsets_of([frames]), moment.start.points)
                for rows in (moment.actions, plan.frames(frames), [held] * frames)
            )
            for kind, guess in zip(("error", "still"), guesses, strict=True):
                for component, errors in robot.geometry.errors(true, guess).items():
                    name = f"{robot.name}.{component}" if len(processor.robots) > 1 else component
                    squares[f"{kind}/{name}"].append(np.square(errors).ravel())
    return {name: math.sqrt(np.concatenate(parts).mean()) for name, parts in squares.items()}
