"""A model and its tokenizer, ready to write."""

import datetime
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import nn

from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.core.seeds import derive_seed
from tokenloom.inference.text.batcher import Job, Writer
from tokenloom.inference.text.detokenize import TextStream
from tokenloom.inference.text.sampling import Sampler, Sampling
from tokenloom.sources.text.chats import Chat, as_messages
from tokenloom.text.chat import ChatFormat
from tokenloom.text.tokenizer import Tokenizer, encode_prompt, unknown_id


class Options(TypedDict, total=False):
    """The options of `generate`, `stream` and `chat`."""

    max_tokens: int
    """The most new tokens. Default: 200."""
    temperature: float
    """0 is greedy. Default: 0.8."""
    top_k: int | None
    top_p: float | None
    stop: str | Sequence[str]
    """End before the first of these strings."""
    seed: int | None
    """Default: a new one for each call."""
    sampler: Sampler | None
    """A function (logits, generator) -> id, in place of temperature, top_k and top_p."""


@dataclass(frozen=True)
class TextModel:
    """What `load` returns. Writing ends at the end-of-text token, a stop string or `max_tokens`."""

    model: nn.Module
    tokenizer: Tokenizer
    context: int | None
    _quick: bool = True  # False spares a few short samples the wait for compiled code.

    @overload
    def generate(self, prompt: str = "", **options: Unpack[Options]) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[str], **options: Unpack[Options]) -> list[str]: ...
    def generate(self, prompt: str | Sequence[str] = "", **options: Unpack[Options]) -> str | list[str]:
        """The continuation of a prompt, or of each of several, which are decoded as one batch."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        jobs = self._jobs([encode_prompt(self.tokenizer, each) for each in prompts], **options)
        texts = dict.fromkeys(jobs, "")
        for job, piece in self._write(jobs):
            texts[job] += piece
        return texts[jobs[0]] if isinstance(prompt, str) else list(texts.values())

    def stream(self, prompt: str = "", **options: Unpack[Options]) -> Iterator[str]:
        """The continuation in pieces, as it is written. They join to what `generate` returns."""
        jobs = self._jobs([encode_prompt(self.tokenizer, prompt)], **options)
        return (piece for _, piece in self._write(jobs) if piece)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[Options]) -> str:
        """The assistant's next turn, after messages with a "role" and a "content"."""
        jobs = self._replies([self._chat_prompt(messages)], **options)
        return "".join(piece for _, piece in self._write(jobs))

    def _write(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, str]]:
        writer = self._writer()
        if jobs:
            writer.add(jobs)
        while writer.jobs:
            yield from writer.step()

    def _writer(self) -> Writer:
        return Writer(self.model, self.tokenizer, self.context, self._quick)

    def _jobs(
        self,
        prompts: Sequence[list[int]],
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        sampler: Sampler | None = None,
    ) -> list[Job]:
        require_integer("max_tokens", max_tokens, 0)
        stops = [stop] if isinstance(stop, str) else list(stop)
        require(all(stops), "A stop string cannot be empty.")
        sampler = sampler or Sampling(temperature, top_k, top_p)
        # A prompt draws the same numbers alone and in any batch, and its repeats draw others.
        seed = secrets.randbits(63) if seed is None else seed
        seeds = (derive_seed(seed, str(ids), prompts[:index].count(ids)) for index, ids in enumerate(prompts))
        return [
            Job(ids, max_tokens, sampler, torch.Generator().manual_seed(each), TextStream(self.tokenizer, ids, stops))
            for ids, each in zip(prompts, seeds, strict=True)
        ]

    def _replies(self, prompts: Sequence[list[int]], **options: Unpack[Options]) -> list[Job]:
        """Jobs that also end where the chat template ends a turn."""
        jobs = self._jobs(prompts, **options)
        for job in jobs:
            job.end_of_turn = self._chat_format.end_of_turn
        return jobs

    def _chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        try:
            ids = self._chat_format.prompt(Chat(as_messages(messages)))
        except InputError as error:
            raise InputError(f"Cannot use this conversation: {error}") from None
        require(
            ids and unknown_id(self.tokenizer) not in set(ids) - {self.tokenizer.eot_id},
            "The conversation has characters that this model's tokenizer does not know.",
        )
        return ids

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, datetime.date.today())
