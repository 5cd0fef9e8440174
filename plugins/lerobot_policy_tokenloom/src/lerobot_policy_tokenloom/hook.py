"""What lerobot-rollout knows and does not tell a policy: the robot's joint names, and which actions it has sent."""

import functools
import sys
from typing import Any

from tokenloom.inference.policy.policy import check_task


def hook_rollout() -> None:
    """Wrap lerobot-rollout's factory of inference engines, which runs before it connects to the robot.

    If the robot's joint names differ from the policy's, LeRobot pairs them by position, without a warning. The factory
    is given both, so the policy's `match_robot` is called from there.
    """
    context: Any = sys.modules.get("lerobot.rollout.context")
    if context is None or hasattr(context.create_inference_engine, "is_hooked"):
        return
    create = context.create_inference_engine

    @functools.wraps(create)
    def create_hooked(*arguments: Any, **options: Any) -> Any:
        policy = options["policy"]
        if policy.name != "tokenloom":
            return create(*arguments, **options)
        states = options["dataset_features"].get("observation.state", {}).get("names", [])
        policy.match_robot(options["ordered_action_keys"], states, options["fps"])
        check_task(policy.policy, options["task"] or None)
        engine = create(*arguments, **options)
        _report_actions(engine, policy)
        return engine

    context.create_inference_engine = create_hooked
    context.create_inference_engine.is_hooked = True


def _report_actions(engine: Any, policy: Any) -> None:
    """Keep the policy's `last_sent` up to date. LeRobot may hold the robot at any frame of a chunk."""
    get_action = engine.get_action

    @functools.wraps(get_action)
    def get_and_report(*arguments: Any, **options: Any) -> Any:
        action = get_action(*arguments, **options)
        if action is not None:
            policy.last_sent = action.cpu().numpy()
        return action

    engine.get_action = get_and_report
