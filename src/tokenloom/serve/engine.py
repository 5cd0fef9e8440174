"""The thread that decodes for all requests, in one batch that they join and leave between steps."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence

from tokenloom.inference.text.batcher import Job, Writer
from tokenloom.inference.text.model import TextModel
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.guard import Refusal

log = logging.getLogger(__name__)

_WAKE_SECONDS = 0.02  # A quick model's tokens are sent a few at a time, as each message costs more than a token.


class Order:
    """The jobs of one request. The engine's thread fills it, and the event loop reads it."""

    def __init__(self, jobs: Sequence[Job], streaming: bool) -> None:
        self.jobs, self._loop, self._news = jobs, asyncio.get_running_loop(), asyncio.Event()
        self._pieces: deque[tuple[Job, str | None, bool]] = deque()
        self._due = 0.0 if streaming else float("inf")

    def deliver(self, job: Job, piece: str | None, last: bool) -> None:
        """A piece of None says that decoding has failed."""
        self._pieces.append((job, piece, last))
        if last or time.monotonic() >= self._due:
            self._due = max(self._due, time.monotonic() + _WAKE_SECONDS)
            self._loop.call_soon_threadsafe(self._news.set)

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled = True

    async def updates(self) -> AsyncIterator[tuple[int, str, str | None]]:
        """A job's number, its new text, and at the last why it has ended."""
        left = len(self.jobs)
        while left:
            await self._news.wait()
            self._news.clear()
            news: dict[Job, tuple[str, bool]] = {}
            while self._pieces:
                job, piece, last = self._pieces.popleft()
                if piece is None:
                    raise Refusal(500, "The model failed. The server's log says why.")
                news[job] = news.get(job, ("",))[0] + piece, last
            for job, (text, last) in news.items():
                left -= last
                if text or last:
                    yield self.jobs.index(job), text, job.ending if last else None


class Engine:
    def __init__(self, model: TextModel, config: ServeConfig) -> None:
        self._model, self._config = model, config
        self._orders: dict[Job, Order] = {}  # Of every job that waits or is being decoded.
        self._waiting: deque[Job] = deque()
        self._changed, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, args=(model._writer(),), daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        return len(self._orders)

    def submit(self, jobs: Sequence[Job], streaming: bool) -> Order:
        order = Order(jobs, streaming)
        with self._changed:
            if self.load + len(jobs) > self._config.max_batch + self._config.max_queue:
                raise Refusal(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
            self._orders |= dict.fromkeys(jobs, order)
            self._waiting += jobs
            self._changed.notify()
        return order

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _run(self, writer: Writer) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or self._orders)
                if self._stopping:
                    return
                for job in [job for job in self._waiting if job.cancelled]:
                    self._waiting.remove(job)
                    self._orders.pop(job).deliver(job, "", True)
                room = min(len(self._waiting), self._config.max_batch - len(writer.jobs))
                new = [self._waiting.popleft() for _ in range(room)]
                taken = [*writer.jobs, *new]
            try:
                if new:
                    writer.add(new)
                for job, piece in writer.step() if taken else ():
                    order = self._orders.pop(job) if job.ending else self._orders[job]
                    order.deliver(job, piece, bool(job.ending))
            except Exception:
                log.exception("Decoding failed.")
                writer = self._model._writer()  # The old one would reuse a cache that was left half written.
                for job in taken:
                    if job in self._orders:
                        self._orders.pop(job).deliver(job, None, True)
