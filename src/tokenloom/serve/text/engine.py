"""The server's decoding thread. It does continuous batching: requests join and leave between decoding steps."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from tokenloom.inference.text.batcher import ContinuousBatcher, Generation
from tokenloom.inference.text.generator import TextGenerator
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.guard import Refusal

log = logging.getLogger(__name__)

_WAKE_SECONDS = 0.02  # A quick model's tokens are sent a few at a time, as each message costs more than a token.


class Update(NamedTuple):
    """What is new of the generation at `position` in its request."""

    position: int
    text: str
    tokens: int
    """How many tokens it has in all."""
    finish_reason: str | None

    def after(self, earlier: "Update | None") -> "Update":
        return self._replace(text=earlier.text + self.text) if earlier else self


class Submission:
    """The generations of one request. The engine's thread fills it, and the event loop reads it."""

    def __init__(self, generations: Sequence[Generation], streaming: bool) -> None:
        self.generations = generations
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._pieces: deque[Update | None] = deque()
        self._due = 0.0 if streaming else float("inf")

    def deliver(self, generation: Generation, piece: str | None, last: bool) -> None:
        """Pass new text to the event loop. A piece of None says that decoding has failed."""
        position = self.generations.index(generation)
        reason = generation.finish_reason
        self._pieces.append(None if piece is None else Update(position, piece, len(generation.ids), reason))
        if last or time.monotonic() >= self._due:
            self._due = max(self._due, time.monotonic() + _WAKE_SECONDS)
            self._loop.call_soon_threadsafe(self._ready.set)

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancelled = True

    async def updates(self) -> AsyncIterator[Update]:
        left = len(self.generations)
        while left:
            await self._ready.wait()
            self._ready.clear()
            merged: dict[int, Update] = {}
            while self._pieces:
                if (update := self._pieces.popleft()) is None:
                    raise Refusal(500, "The model failed. The server's log says why.")
                merged[update.position] = update.after(merged.get(update.position))
            for update in merged.values():
                left -= bool(update.finish_reason)
                if update.text or update.finish_reason:
                    yield update


class Engine:
    """The request queue, and the one thread that decodes for all requests."""

    def __init__(self, generator: TextGenerator, config: ServeConfig) -> None:
        self._generator, self._config = generator, config
        self._submissions: dict[Generation, Submission] = {}  # It holds every generation that waits or is active.
        self._waiting: deque[Generation] = deque()
        self._changed, self._stopping = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, args=(generator.new_batcher(),), daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        return len(self._submissions)

    def submit(self, generations: Sequence[Generation], streaming: bool) -> Submission:
        submission = Submission(generations, streaming)
        with self._changed:
            if self.load + len(generations) > self._config.max_batch + self._config.max_queue:
                raise Refusal(429, "The queue is full. Try again shortly.", code="rate_limit_exceeded")
            self._submissions |= dict.fromkeys(generations, submission)
            self._waiting += generations
            self._changed.notify()
        return submission

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _run(self, batcher: ContinuousBatcher) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or self._submissions)
                if self._stopping:
                    return
                for generation in [generation for generation in self._waiting if generation.cancelled]:
                    self._waiting.remove(generation)
                    generation.finish_reason = "stop"
                    self._submissions.pop(generation).deliver(generation, "", True)
                room = min(len(self._waiting), self._config.max_batch - len(batcher.active))
                new = [self._waiting.popleft() for _ in range(room)]
                taken = [*batcher.active, *new]
            try:
                if new:
                    batcher.add(new)
                if not taken:
                    continue
                for generation, piece in batcher.step():
                    finished = generation.finish_reason is not None
                    submission = self._submissions.pop(generation) if finished else self._submissions[generation]
                    submission.deliver(generation, piece, finished)
            except Exception:
                log.exception("Decoding failed.")
                batcher = self._generator.new_batcher()  # The old one would reuse a cache that was left half written.
                for generation in taken:
                    if generation in self._submissions:
                        self._submissions.pop(generation).deliver(generation, None, True)
