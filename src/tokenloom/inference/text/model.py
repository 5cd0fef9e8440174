"""The public text API: `TextModel`, a model with its tokenizer, and `Conversation`, a multi-turn chat with one."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Unpack, overload

from torch import nn

from tokenloom.core.errors import require
from tokenloom.inference.text.batcher import Generation
from tokenloom.inference.text.generator import Options, TextGenerator
from tokenloom.inference.text.scoring import Continuation
from tokenloom.text.tokenizer import Tokenizer, encode_continuation, encode_prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Completion:
    """A generated text with its tokens, as `TextModel.complete` returns it."""

    text: str
    ids: list[int]
    """Every token that was sampled. That includes an EOS token, or those of a stop string, which `text` lacks."""
    logprobs: list[float]
    """The log-probability of each under the model, before any temperature, penalty or truncation."""
    finish_reason: Literal["stop", "length"] | None


@dataclass(frozen=True)
class TextModel:
    """A language model, as `load` returns it. It stops at an EOS token, a stop string or `max_tokens`."""

    model: nn.Module
    tokenizer: Tokenizer
    context: int | None

    @overload
    def generate(self, prompt: str = "", **options: Unpack[Options]) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], **options: Unpack[Options]) -> list[str]: ...
    def generate(self, prompt: str | Sequence[str] = "", **options: Unpack[Options]) -> str | list[str]:
        """The continuation of a prompt, or of each of several, which are decoded as one batch."""
        texts = self._generator.complete(self._generations(prompt, options))
        return texts[0] if isinstance(prompt, str) else texts

    @overload
    def complete(self, prompt: str = "", **options: Unpack[Options]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def complete(self, prompt: Sequence[str], **options: Unpack[Options]) -> list[Completion]: ...
    def complete(self, prompt: str | Sequence[str] = "", **options: Unpack[Options]) -> Completion | list[Completion]:
        """As `generate`, with the ids of each text and their log-probabilities."""
        generations = self._generations(prompt, options)
        for generation in generations:
            generation.top_logprobs = 0
        completions = [
            Completion(text, each.ids, [score.logprob for score in each.scores], each.finish_reason)
            for each, text in zip(generations, self._generator.complete(generations), strict=True)
        ]
        return completions[0] if isinstance(prompt, str) else completions

    @overload
    def score(self, prompts: str, continuations: str) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, prompts: str | Sequence[str], continuations: Sequence[str]) -> list[float]: ...
    def score(self, prompts: str | Sequence[str], continuations: str | Sequence[str]) -> float | list[float]:
        """Each continuation's summed log-probability after its prompt, in nats. One prompt may serve for all.

        A space between the two belongs to the continuation, as in `score("It is", " blue")`.
        """
        texts = [continuations] if isinstance(continuations, str) else list(continuations)
        prompts = [prompts] * len(texts) if isinstance(prompts, str) else list(prompts)
        require(len(prompts) == len(texts), f"There are {len(prompts):,} prompts for {len(texts):,} continuations.")
        pairs = [Continuation(*encode_continuation(self.tokenizer, *pair)) for pair in zip(prompts, texts, strict=True)]
        self._warn_if_truncated([len(pair.prompt) + len(pair.ids) - 1 for pair in pairs])
        sums = [math.fsum(score.logprob for score in scores) for scores in self._generator.score(pairs)]
        return sums[0] if isinstance(continuations, str) else sums

    def stream(self, prompt: str = "", **options: Unpack[Options]) -> Iterator[str]:
        """The continuation in pieces, as it is generated. They join to what `generate` returns."""
        return (piece for _, piece in self._generator.stream(self._generations(prompt, options)) if piece)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> str:
        """The assistant's next turn, after messages with a "role" and a "content".

        `tools` are JSON schemas of the functions that it may call, and a call is in the text, as its template writes
        one. `template_arguments` are variables of the chat template, such as `{"enable_thinking": False}`.
        """
        generator = self._generator
        prompt = generator.chat_prompt(messages, tools, template_arguments)
        self._warn_if_truncated([len(prompt)])
        return generator.complete(generator.replies([prompt], **options))[0]

    def _generations(self, prompt: str | Sequence[str], options: Options) -> list[Generation]:
        ids = [encode_prompt(self.tokenizer, each) for each in ([prompt] if isinstance(prompt, str) else prompt)]
        self._warn_if_truncated(list(map(len, ids)))
        return self._generator.generations(ids, **options)

    def _warn_if_truncated(self, lengths: list[int]) -> None:
        if warning := self._generator.truncation(lengths):
            log.warning(warning)

    @cached_property
    def _generator(self) -> TextGenerator:
        return TextGenerator(self.model, self.tokenizer, self.context)


def generator_of(model: TextModel) -> TextGenerator:
    """The model's generator, for tokenloom's other packages. It is no part of the public class."""
    return model._generator  # noqa: SLF001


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
        # Drop the oldest exchanges until the prompt leaves room for a reply. The system turn stays.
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
