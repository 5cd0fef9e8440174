"""A conversation that keeps what the model has read from turn to turn."""

from collections.abc import Iterator
from typing import Unpack

from tokenloom.inference.text.model import Options, TextModel


class Conversation:
    """Each turn reads only what is new. Past the model's context, the oldest turns are left out."""

    def __init__(self, model: TextModel, system: str | None = None) -> None:
        self._model, self._writer = model, model._writer()
        self.messages: list[dict[str, str]] = [{"role": "system", "content": system}] if system else []
        """The turns so far."""

    def say(self, text: str, **options: Unpack[Options]) -> Iterator[str]:
        """The reply, in pieces. As much of it as is taken becomes the assistant's turn."""
        turns = [*self.messages, {"role": "user", "content": text}]
        shown, first = list(turns), int(turns[0]["role"] == "system")
        limit = getattr(self._model.model, "max_positions", None) or float("inf")
        room = min(options.get("max_tokens", 200), limit / 4)
        while len(ids := self._model._chat_prompt(shown)) + room > limit and len(shown) > first + 2:
            del shown[first : first + 2]
        jobs = self._model._replies([ids], **options)
        self._writer.jobs.clear()
        self._writer.add(jobs)
        self.messages = [*turns, reply := {"role": "assistant", "content": ""}]
        while self._writer.jobs == jobs:  # A later turn takes the writer over, and so ends this one.
            if piece := self._writer.step()[0][1]:
                reply["content"] += piece
                yield piece
