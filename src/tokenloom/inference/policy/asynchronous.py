"""Asynchronous inference: the next action chunk is planned in a thread while the present one runs.

    frames of the old chunk    ...  a  b  c
    frames of the new chunk         a  b  c  d  e  f  ...
                                    ^        ^
                          it is planned      it takes over, `delay` frames later

The frames that run meanwhile are the new chunk's prefix, so the motion does not jump where the chunks join.
"""

import copy
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.core.errors import require, require_integer
from tokenloom.inference.policy.guard import Guard
from tokenloom.inference.policy.policy import Policy, planning_ahead, robot_number, set_ended, warm_up
from tokenloom.robot.observation import read_observation

log = logging.getLogger(__name__)


class AsyncPolicy:
    """Drives a `Policy` without pausing to plan. Call `act` once for each frame, from one thread.

    Each chunk has `delay` frames of time to be planned in, so the robot reacts that much later. By default that is as
    many as the policy allows. The actions depend on the delay, and never on how long planning really takes.
    It drives a copy of the `Policy`, so nothing that is done with the original can disturb a plan.
    """

    def __init__(self, policy: Policy, delay: int | None = None) -> None:
        require(isinstance(policy, Policy), "AsyncPolicy takes the policy that `load` gives.")
        most = min(policy.execute, policy.horizon - policy.execute)
        require(most > 0, f"AsyncPolicy needs frames to spare. Set execute below the horizon, {policy.horizon}.")
        delay = most if delay is None else delay
        require_integer("delay", delay)
        require(
            delay <= most,
            f"A delay of {delay} frames needs a policy that executes at least as many of each chunk, and has as many "
            f"to spare. This one executes {policy.execute} of {policy.horizon}, which allows {most}.",
        )
        self._policy, self._limits = planning_ahead(policy)
        self.delay, self._execute = delay, policy.execute
        self.late = 0
        """How many chunks were not ready in time, so that `act` had to wait. `reset` does not clear it."""
        self._worker = ThreadPoolExecutor(1, "tokenloom-planner")  # Its thread ends when this object is collected.
        self._calls: deque[Future[Any]] = deque()  # What the thread has been given, in order.
        self._next: Future[Floats] | None = None
        self._chunk: Floats | None = None
        self._frame = 0
        self._state_shape: tuple[int, ...] = ()
        self._guards: list[Guard] = []  # One for each environment.
        self._worker.submit(warm_up, self._policy).result()
        self.interventions = self._policy.interventions = policy.interventions
        """The counts of the policy's own `interventions`."""

    @property
    def cameras(self) -> dict[str, dict[str, Any]]:
        """Those of the policy."""
        return self._policy.cameras

    def reset(self, **options: Any) -> None:
        """Begin an episode, with the arguments of `Policy.reset`. A chunk that is being planned is discarded."""
        require(options.get("rows") is None, "All environments of an asynchronous batch begin together.")
        for error in self._discard():
            log.warning("The last episode ended before this was raised: %s", error)
        self._policy.reset(**options)
        self._guards = []

    def act(self, observation: Any) -> Floats:
        """The next action. It waits only for an episode's first chunk, for one that is late, and if the arm was moved.

        A state that is not valid raises at once, and what else the policy refuses at a later call. Both end the chunk.
        """
        try:
            states = self._states(observation)
            if self._guards and self._observe(states):
                for error in self._discard():
                    raise error
            return self._guarded(self._act(observation), states)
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
            self._chunk = self._submit(self._policy.plan, observation, frames=frames).result()
            self._frame = 0
        elif self._frame == self._execute:
            prefix = self._prefix(self._chunk[..., self._execute :, :])
            self._next = self._submit(self._policy.plan, observation, self._execute, frames=frames, prefix=prefix)
        else:
            self._submit(self._policy.observe, observation)
        self._frame += 1
        return np.array(self._chunk[..., self._frame - 1, :])

    def _states(self, observation: Any) -> Floats:
        states = read_observation(observation, sees=bool(self.cameras)).states
        require(np.isfinite(states).all(), "The observation is not finite.")
        require(
            not self._guards or states.shape == self._state_shape,
            f"The observation had the shape {self._state_shape}, and now {states.shape}. Call reset() first.",
        )
        self._state_shape = states.shape
        return np.atleast_2d(states)

    def _guarded(self, planned: Floats, states: Floats) -> Floats:
        if not self._guards:  # Only the first plan tells which robot this is.
            self._guards = [Guard(self._limits[robot_number(self._policy)], self.interventions) for _ in states]
            self._observe(states)
        rows = [guard.check(row) for guard, row in zip(self._guards, np.atleast_2d(planned), strict=True)]
        return np.reshape(rows, planned.shape)

    def _observe(self, states: Floats) -> bool:
        """Show the guard of each running episode its state. Returns whether any arm has been moved."""
        pairs = zip(self._guards, states, strict=True)
        moved = [guard.observe(state) for guard, state in pairs if not guard.has_ended]
        return any(moved)

    def _prefix(self, committed: Floats) -> Floats | None:
        return committed

    def _submit(self, call: Callable[..., Any], observation: Any, *arguments: Any, **options: Any) -> Future[Any]:
        """The observation is copied, since a camera's driver may write the next frame into the same array."""
        self._calls.append(self._worker.submit(call, copy.deepcopy(observation), *arguments, **options))
        return self._calls[-1]

    def _discard(self) -> list[BaseException]:
        """End the chunk, once the thread has finished. Returns what the thread raised and nobody has seen yet."""
        errors = [error for call in self._calls if (error := call.exception())]
        self._calls.clear()
        self._chunk = self._next = None
        return errors


def set_asynchronous_ended(runner: AsyncPolicy, row: int, has_ended: bool) -> None:
    """As `set_ended`, once the thread has dealt with the observations that came before."""
    runner._guards[row].has_ended = has_ended  # noqa: SLF001 (As a method, this would be public.)
    runner._worker.submit(set_ended, runner._policy, row, has_ended).result()  # noqa: SLF001


class WithoutPrefixes(AsyncPolicy):
    """For comparison in a simulator: each chunk is planned as if there were no delay, and its first frames are lost."""

    def _prefix(self, committed: Floats) -> None:
        return None
