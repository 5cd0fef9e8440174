"""What validation adds for a policy: its open-loop error in physical units, and its score in an environment."""

import json
from typing import Any, cast

from tokenloom.config.train import RolloutConfig
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.inference.policy.open_loop import chunk_errors
from tokenloom.inference.policy.policy import Policy
from tokenloom.inference.policy.rollout import groups, run_group, summarize
from tokenloom.models.network import evaluating
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor
from tokenloom.tasks.base import Replica

_VALIDATED_CHUNKS = 64


def open_loop_metrics(replica: Replica, processor: Processor, held_out: RobotDataset) -> dict[str, float]:
    if replica.collectives.rank:
        return {}
    with evaluating(replica.model):
        errors = chunk_errors(cast(PolicyNetwork, replica.model), processor, held_out, _VALIDATED_CHUNKS)
    return {f"val_{name}": value for name, value in errors.items()}


def rollout_metrics(replica: Replica, processor: Processor, config: RolloutConfig) -> dict[str, Any]:
    """The workers share the episodes in fixed groups, so their number cannot change the result."""
    if not config.env:
        return {}
    collectives, options, outcomes = replica.collectives, json.loads(config.options), []
    reset: dict[str, Any] = {"task": config.task, "robot": config.robot, "command": config.command or None}
    with evaluating(replica.model):
        policy = Policy(cast(PolicyNetwork, replica.model), processor)
        for seeds in groups(config.seed, config.episodes)[collectives.rank :: collectives.world_size]:
            outcomes += run_group(policy, config.env, seeds, options, config.max_steps, **reset)
    result = summarize(outcome for each in collectives.all_gather(outcomes) for outcome in each)
    return {"rollout_score": result.score, "rollout_success": result.success_rate}
