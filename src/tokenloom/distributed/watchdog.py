"""Waiting for other workers in a way that can time out, names a frozen one, and leaves Ctrl-C working.

The backend's own timeout cannot tell a frozen worker from one that prepares data for an hour. So each rank publishes a
heartbeat in the process group's store, and a wait times out only while no rank makes progress.
"""

import contextlib
import datetime
import functools
import itertools
import json
import logging
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tokenloom.core.errors import WorkerStalled

T = TypeVar("T")
Activity = Literal["waiting", "bounded", "unbounded"]
Calls = queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]

log = logging.getLogger(__name__)

_DEFAULT_MINUTES = 10.0
_NOTICE_SECONDS = 60
_UNUSED_TAG = 1 << 20


class Heartbeat(NamedTuple):
    beats: int
    progress: int
    """It rises with each micro-batch and collective, and with each beat during unbounded work."""
    activity: Activity


class Stall:
    """A time without progress. It is counted in ticks and not by the clock, so that a suspended job loses none."""

    def __init__(self, minutes: float) -> None:
        self._minutes, self._seconds, self._announced = minutes, 0.0, False

    def tick(self, seconds: float, late: Sequence[int], announce: bool = True) -> None:
        """Give a notice after a while, and raise at the timeout. `late` are the ranks to blame, if they are known."""
        self._seconds += seconds
        who = _name(late) if late else "a worker, or the network between them,"
        if self._seconds >= 60 * self._minutes:
            raise WorkerStalled(
                f"Timed out: {who} made no progress for {self._minutes:g} min. Run the same command to resume. "
                "If it was only slow, raise --worker-timeout-minutes.",
                late,
            )
        if announce and not self._announced and self._seconds >= min(_NOTICE_SECONDS, 30 * self._minutes):
            self._announced = True
            log.warning(
                f"Waiting: {who} made no progress for {self._seconds:.0f} s. The run ends after {self._minutes:g} min "
                "of that (--worker-timeout-minutes)."
            )


class Watchdog:
    """One rank's heartbeat, and its waits for the others. `check` may raise to end a wait."""

    def __init__(
        self,
        minutes: float | None = None,
        check: Callable[[], None] = lambda: None,
        host_group: dist.ProcessGroup | None = None,
    ) -> None:
        self._minutes = minutes or _DEFAULT_MINUTES
        self._check = check
        self._host_group = host_group
        self._tick = min(1.0, 60 * self._minutes / 20)
        self._rank, self._progress = 0, 0
        self._activity: Activity = "unbounded"
        self._heartbeats: list[Heartbeat] = []

    @contextlib.contextmanager
    def beating(self, store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
        """Exchange heartbeats on a thread, because the store blocks when the machine that hosts it is frozen."""
        self._rank, beats, done = rank, itertools.count(), threading.Event()
        keys = [f"tokenloom/heartbeat/{each}" for each in range(world_size)]

        def exchange() -> None:
            self._progress += self._activity == "unbounded"
            with contextlib.suppress(RuntimeError):  # A lost store shows as a lack of progress.
                store.set(keys[rank], json.dumps(Heartbeat(next(beats), self._progress, self._activity)))
                if self._activity == "waiting" and store.check(keys):
                    self._heartbeats = [Heartbeat(*json.loads(value)) for value in store.multi_get(keys)]

        def beat() -> None:
            while not done.wait(self._tick):
                exchange()

        exchange()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(1)

    def bounded(self) -> contextlib.AbstractContextManager[None]:
        """Mark work that must end within the timeout, such as a micro-batch. Any other may take as long as it needs."""
        return self._doing("bounded")

    def wait(self, collective: Callable[[], T]) -> T:
        """Run a blocking call on a thread. Python handles no signal while its main thread is inside one."""
        outcome: futures.Future[T] = futures.Future()
        with self._doing("waiting"):
            try:
                self._calls.put((collective, outcome))
                self._watch(outcome)
            except BaseException:
                abort_collectives(self._host_group)
                futures.wait([outcome], 1)
                raise
        return outcome.result()

    @functools.cached_property
    def _calls(self) -> Calls:
        """One thread serves all waits, as starting one takes longer than a small collective.

        It is a daemon, unlike those of an executor, so that a call which cannot be aborted does not block the exit.
        """
        calls: Calls = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(calls,), daemon=True).start()
        weakref.finalize(self, calls.put, None)
        return calls

    def _watch(self, outcome: futures.Future[T]) -> None:
        """Return when the outcome is there, unless all ranks stall first."""
        stall = Stall(self._minutes)
        start = self._heartbeats
        explained = False
        for ticks in itertools.count(1):
            if futures.wait([outcome], self._tick).done:
                return
            self._check()
            now = self._heartbeats
            if [each.progress for each in now] != [each.progress for each in start]:
                stall, start = Stall(self._minutes), now
                if not explained and ticks * self._tick >= 60 * self._minutes:
                    explained = True
                    self._explain_long_wait(now)
            late = _late_ranks(start, now)
            speaks = set(range(self._rank)) <= set(late)  # The first rank that waits gives the notice for all.
            stall.tick(self._tick, late, announce=speaks)

    def _explain_long_wait(self, heartbeats: Sequence[Heartbeat]) -> None:
        busy = [rank for rank, each in enumerate(heartbeats) if each.activity == "unbounded"]
        if busy and set(range(self._rank)) <= set(busy):
            log.info(f"Still waiting for {_name(busy)}, whose work outside a training step has no time limit.")

    @contextlib.contextmanager
    def _doing(self, activity: Activity) -> Iterator[None]:
        before, self._activity = self._activity, activity
        try:
            yield
        finally:
            self._activity = before
            self._progress += 1


def _serve(calls: Calls) -> None:
    for collective, outcome in iter(calls.get, None):
        try:
            outcome.set_result(collective())
        except BaseException as error:
            outcome.set_exception(error)
        del collective, outcome  # They hold tensors, which must not live until the next call.


def minutes_to_start(minutes: float | None) -> float:
    """A short timeout does not apply to starting, which has no heartbeats and is slow on a network disk."""
    return max(minutes or 0, _DEFAULT_MINUTES)


def abort_collectives(host_group: dist.ProcessGroup | None = None) -> None:
    """Make this rank's pending collectives fail. The process group cannot be destroyed while one is pending."""
    if dist.group.WORLD is None:
        return
    # gloo ignores `abort`, but it closes all its connections when a receive times out.
    for peer in set(range(dist.get_world_size())) - {dist.get_rank()}:
        with contextlib.suppress(RuntimeError):
            receive = (host_group or dist.group.WORLD).recv([torch.empty(1)], peer, _UNUSED_TAG)
            receive.wait(datetime.timedelta(milliseconds=1))
    dist.group.WORLD.abort()


def _late_ranks(start: Sequence[Heartbeat], now: Sequence[Heartbeat]) -> list[int]:
    """The ranks that have stopped beating, or have not come to the collective. If none beats, the store is lost."""
    if start == now:
        return []
    return [rank for rank, each in enumerate(now) if each.beats == start[rank].beats or each.activity != "waiting"]


def _name(ranks: Sequence[int]) -> str:
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
