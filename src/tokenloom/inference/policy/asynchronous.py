"""Asynchronous inference: the next action chunk is planned in a thread while the present one runs.

    frames of the old chunk    ...  a  b  c
    frames of the new chunk         a  b  c  d  e  f  ...
                                    ^        ^
                          it is planned      it takes over, `delay` frames later

The frames that run meanwhile are the new chunk's prefix, so the motion does not jump where the chunks join.
"""

import copy
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.core.errors import require, require_integer
from tokenloom.inference.policy.policy import Policy, warm_up


class AsyncPolicy:
    """Drives a `Policy` without pausing to plan. Call `act` once for each frame, from one thread.

    Each chunk has `delay` frames of time to be planned in, so the robot reacts that much later. By default that is as
    many as the policy allows. The actions depend on the delay, and never on how long planning really takes.
    The `Policy` is reset, and must not be used directly until the next `reset`.
    """

    def __init__(self, policy: Policy, delay: int | None = None) -> None:
        most = min(policy.execute, policy.horizon - policy.execute)
        delay = max(1, most) if delay is None else delay
        require_integer("delay", delay)
        require(
            delay <= most,
            f"A delay of {delay} frames needs a policy that executes at least as many of each chunk, and has as many "
            f"to spare. This one executes {policy.execute} of {policy.horizon}, which allows {most}.",
        )
        self.policy, self.delay, self._execute = policy, delay, policy.execute
        self.late = 0
        """How many chunks were not ready in time, so that `act` had to wait. `reset` does not clear it."""
        self._worker = ThreadPoolExecutor(1, "tokenloom-planner")  # Its thread ends when this object is collected.
        self._calls: deque[Future[Any]] = deque()  # What the thread has been given, in order.
        self._next: Future[Floats] | None = None
        self._chunk: Floats | None = None
        self._frame = 0
        self._worker.submit(warm_up, policy).result()

    @property
    def cameras(self) -> dict[str, dict[str, Any]]:
        """Those of the policy."""
        return self.policy.cameras

    def reset(self, **options: Any) -> None:
        """Begin an episode, with the arguments of `Policy.reset`. A chunk that is being planned is discarded."""
        require(options.get("rows") is None, "All environments of an asynchronous batch begin together.")
        self._discard()
        self.policy.reset(**options)

    def act(self, observation: Any) -> Floats:
        """The next action. It waits only for an episode's first chunk, and for one that is late.

        An observation that the policy refuses raises at a later call, within `delay` frames. That ends the chunk.
        """
        try:
            return self._act(observation)
        except BaseException:
            self._discard()
            raise

    def _act(self, observation: Any) -> Floats:
        frames = self._execute + self.delay
        if self._next and self._frame == frames:
            self.late += not self._next.done()
            self._chunk, self._frame = self._next.result(), self.delay
        while self._calls and (self._calls[0].done() or len(self._calls) > self.delay):
            self._calls.popleft().result()  # This raises what the policy did.
        if self._chunk is None:
            self._chunk, self._frame = self._submit(self.policy.plan, observation, frames=frames).result(), 0
        elif self._frame == self._execute:
            prefix = self._prefix(self._chunk[..., self._execute :, :])
            self._next = self._submit(self.policy.plan, observation, self._execute, frames=frames, prefix=prefix)
        else:
            self._submit(self.policy.observe, observation)
        self._frame += 1
        return np.array(self._chunk[..., self._frame - 1, :])

    def _prefix(self, committed: Floats) -> Floats | None:
        return committed

    def _submit(self, call: Callable[..., Any], observation: Any, *arguments: Any, **options: Any) -> Future[Any]:
        """The observation is copied, since a camera's driver may write the next frame into the same array."""
        self._calls.append(self._worker.submit(call, copy.deepcopy(observation), *arguments, **options))
        return self._calls[-1]

    def _discard(self) -> None:
        wait(self._calls)
        self._calls.clear()
        self._chunk = self._next = None


class WithoutPrefixes(AsyncPolicy):
    """For comparison in a simulator: each chunk is planned as if there were no delay, and its first frames are lost."""

    def _prefix(self, committed: Floats) -> None:
        return None
