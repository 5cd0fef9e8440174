"""Evaluating a policy: its open-loop error against held-out action chunks, and its score in an environment."""

import json
import math
from collections import defaultdict
from typing import Any, cast

import numpy as np

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.config.train import RolloutConfig
from tokenloom.core.seeds import derive_seed
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.inference.policy.action_sampler import ActionSampler, ChunkQuery
from tokenloom.inference.policy.policy import Policy
from tokenloom.inference.policy.rollout import groups, run_group, summarize
from tokenloom.models.network import evaluating
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor
from tokenloom.tasks.base import Replica

_VALIDATED_CHUNKS = 64
_BATCH_SIZE = 64


def chunk_errors(sampler: ActionSampler, examples: RobotDataset, count: int) -> dict[str, float]:
    """The RMS error of each component in physical units, on `count` evenly spread frames.

    "error/NAME" is the policy's error, and "still/NAME" that of a baseline that holds the last command.
    The network must be in eval mode.
    """
    processor, squares = sampler.processor, defaultdict(list)
    indices = np.unique(np.linspace(0, len(examples) - 1, min(count, len(examples))).astype(int)).tolist()
    for first in range(0, len(indices), _BATCH_SIZE):
        samples = {index: examples.sample(index) for index in indices[first : first + _BATCH_SIZE]}
        queries = [
            ChunkQuery(sample.observation, sample.start, np.random.default_rng(derive_seed("error", index)))
            for index, sample in samples.items()
        ]
        chunks = sampler.sample(queries, processor.settings.temperature)
        for sample, chunk in zip(samples.values(), chunks, strict=True):
            robot, frames = processor.robots[sample.observation.robot], len(sample.actions)
            true, *guesses = (
                robot.geometry.path(np.array(actions), offsets_of([frames]), sample.start.points)
                for actions in (sample.actions, chunk.frames(frames), [robot.holding(sample.previous)] * frames)
            )
            for kind, guess in zip(("error", "still"), guesses, strict=True):
                for component, errors in robot.geometry.errors(true, guess).items():
                    name = f"{robot.name}.{component}" if len(processor.robots) > 1 else component
                    squares[f"{kind}/{name}"].append(np.square(errors).ravel())
    return {name: math.sqrt(np.concatenate(parts).mean()) for name, parts in squares.items()}


def open_loop_metrics(replica: Replica, processor: Processor, held_out: RobotDataset) -> dict[str, float]:
    if replica.collectives.rank:
        return {}
    with evaluating(replica.model):
        sampler = ActionSampler(cast(PolicyNetwork, replica.model), processor)
        return {f"val_{name}": value for name, value in chunk_errors(sampler, held_out, _VALIDATED_CHUNKS).items()}


def rollout_metrics(replica: Replica, processor: Processor, config: RolloutConfig) -> dict[str, Any]:
    """The workers share the episodes in fixed groups, so their number cannot change the result."""
    if not config.env:
        return {}
    collectives, options, outcomes = replica.collectives, json.loads(config.options), []
    reset: dict[str, Any] = {"task": config.task, "robot": config.robot, "command": config.command or None}
    with evaluating(replica.model):
        policy = Policy(ActionSampler(cast(PolicyNetwork, replica.model), processor))
        for seeds in groups(config.seed, config.episodes)[collectives.rank :: collectives.world_size]:
            outcomes += run_group(policy, config.env, seeds, options, config.max_steps, **reset)
    result = summarize(outcome for each in collectives.all_gather(outcomes) for outcome in each)
    return {"rollout_score": result.score, "rollout_success": result.success_rate}
