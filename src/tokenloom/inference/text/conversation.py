"""A multi-turn chat that keeps its KV cache from turn to turn."""

from collections.abc import Iterator
from typing import Unpack

from tokenloom.inference.text.generator import Options
from tokenloom.inference.text.model import TextModel, generator_of


class Conversation:
    """A chat with a `TextModel`. Each turn prefills only its new tokens. Past the context, old turns are left out."""

    def __init__(self, model: TextModel, system: str | None = None) -> None:
        self._generator = generator_of(model)
        self._batcher = self._generator.new_batcher()
        self.messages: list[dict[str, str]] = [{"role": "system", "content": system}] if system else []
        """The turns so far."""

    def say(self, text: str, **options: Unpack[Options]) -> Iterator[str]:
        """The reply, in pieces. As much of it as is taken becomes the assistant's turn."""
        turns = [*self.messages, {"role": "user", "content": text}]
        shown, first = list(turns), int(turns[0]["role"] == "system")
        limit = getattr(self._generator.model, "max_positions", None) or float("inf")
        room = min(options.get("max_tokens", 200), limit / 4)
        while len(ids := self._generator.chat_prompt(shown)) + room > limit and len(shown) > first + 2:
            del shown[first : first + 2]
        generations = self._generator.replies([ids], **options)
        self._batcher.active.clear()
        self._batcher.add(generations)
        self.messages = [*turns, reply := {"role": "assistant", "content": ""}]
        while self._batcher.active == generations:  # A later turn takes the batcher over, and so ends this one.
            if piece := self._batcher.step()[0][1]:
                reply["content"] += piece
                yield piece
