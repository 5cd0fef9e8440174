"""Keeping a `Policy` in step with LeRobot's action queue, which may run dry, be cleared, or reject a chunk."""

from typing import Any

import numpy as np

from tokenloom import Policy
from tokenloom.inference.policy.policy import bookmark


class ChunkHistory:
    """A policy's last two chunks. LeRobot does not say whether it took the latest one, so that can be undone."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._chunk: np.ndarray | None = None
        self._earlier_chunk: np.ndarray | None = None
        self._go_back = bookmark(policy)

    def plan(self, observation: dict[str, Any], **options: Any) -> np.ndarray:
        """`Policy.plan`, in LeRobot's float32."""
        go_back = bookmark(self._policy)
        chunk = self._policy.plan(observation, **options).astype(np.float32)
        self._go_back, self._earlier_chunk, self._chunk = go_back, self._chunk, chunk
        return chunk

    def undo(self) -> None:
        """Go back to the chunk before the latest plan. The policy then takes its actions for its own again."""
        self._go_back()
        self._chunk, self._earlier_chunk = self._earlier_chunk, None

    def whole_queue(self, left_over: np.ndarray) -> np.ndarray:
        """All the queued actions (N, K, D). LeRobot cuts them to a fixed length, or pads them with the last one."""
        start = self._follow(left_over)
        return left_over if start is None or self._chunk is None else self._chunk[:, start:]

    def executed(self, sent: np.ndarray | None) -> int | None:
        """How many frames of its chunk a robot has executed if its last action (D,) was `sent`, or None if unknown."""
        frame = None if sent is None else self._follow(sent.reshape(1, 1, -1))
        return None if frame is None else frame + 1

    def _follow(self, actions: np.ndarray) -> int | None:
        """Where the robot's actions begin in their chunk. If that is the earlier one, the latest plan is undone."""
        start = _locate(self._chunk, actions)
        if start is None and (start := _locate(self._earlier_chunk, actions)) is not None:
            self.undo()
        return start


def _locate(chunk: np.ndarray | None, actions: np.ndarray) -> int | None:
    if chunk is None:
        return None
    horizon = chunk.shape[1]
    for start in range(horizon):
        frames = np.minimum(start + np.arange(actions.shape[1]), horizon - 1)
        if np.array_equal(chunk[:, frames], actions):
            return start
    return None
