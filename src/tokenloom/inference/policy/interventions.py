"""Counting and logging what the safety limits do."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

log = logging.getLogger(__name__)

_MESSAGES = {
    "range": "A command was kept inside the demonstrated range ({}). robot.margin widens it.",
    "step": "A command was slowed to the largest step ({}). robot.max_step changes that.",
    "lead": "A command was kept near the measured pose ({}). The arm may be blocked. robot.max_lead changes that.",
    "low_high": "A command was clipped to robot.low or robot.high ({}).",
    "restart": "The arm is not where it was sent ({}), so the policy starts again from its pose.",
    "executed": "The arm's pose says that {} of the last chunk were executed, so the next goes on from there.",
    "unfamiliar_state": "The state is far outside the training data: {}.",
    "implausible_state": "The state is taken for a failed reading, and the robot is held still: {}.",
    "black_image": "The image of the camera {} is black. It may be covered, or disconnected.",
    "unseen_task": "The policy was not trained on the task {}.",
}


def intervene(counts: Counter[str], kind: str, detail: str) -> None:
    """Count an intervention. The first of its kind is logged, and then the 10th, the 100th, and so on."""
    counts[kind] += 1
    if str(counts[kind]).rstrip("0") == "1":
        so_far = f" That has happened {counts[kind]:,} times." if counts[kind] > 1 else ""
        log.warning("%s%s", describe(kind, detail), so_far)


def describe(kind: str, detail: str) -> str:
    return _MESSAGES[kind].format(detail)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """For trial runs, in which no robot is driven."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
