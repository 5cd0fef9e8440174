"""The generation API that `TextModel`, conversations, training samples and the server share. It works on token ids."""

import datetime
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, Unpack

import torch
from torch import nn

from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.core.seeds import derive_seed
from tokenloom.inference.text.batcher import ContinuousBatcher, Generation, window_of
from tokenloom.inference.text.detokenize import Detokenizer
from tokenloom.inference.text.penalties import Penalties
from tokenloom.inference.text.sampling import Sampler, Sampling
from tokenloom.inference.text.scoring import Continuation, TokenScore, score_tokens
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.messages import Chat, as_messages, to_tools
from tokenloom.text.chat import ChatFormat
from tokenloom.text.tokenizer import Tokenizer, unknown_id

log = logging.getLogger(__name__)


class Options(TypedDict, total=False):
    """The options of `generate`, `complete`, `stream` and `chat`."""

    max_tokens: int
    """The most new tokens. Default: 200."""
    temperature: float
    """The sampling temperature. 0 is greedy decoding. Default: 0.8."""
    top_k: int | None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None
    """Nucleus sampling: sample among the likeliest tokens that together have this probability."""
    stop: str | Sequence[str]
    """End before the first of these strings."""
    seed: int | None
    """The random seed. Default: a new one for each call."""
    sampler: Sampler | None
    """A function (logits, generator) -> id, in place of temperature, top_k, top_p and min_p."""
    min_p: float | None
    """Sample among the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: float
    """Divide the logit of each token of the prompt or the text by this, or multiply a negative one. Default: 1."""
    frequency_penalty: float
    """Subtract this from a token's logit for each time that it has been generated. Default: 0."""
    presence_penalty: float
    """Subtract this from the logit of each token that has been generated. Default: 0."""
    logit_bias: Mapping[int, float] | None
    """Add these numbers to the logits of these token ids."""


@dataclass(frozen=True)
class TextGenerator:
    model: nn.Module
    tokenizer: Tokenizer
    context: int | None
    """The window that a model without a state reads at each step. None is the whole sequence."""
    fast: bool = True
    """Whether to use the family's fast decoding step. A few short samples are not worth its start-up time."""

    @cached_property
    def window(self) -> int | None:
        return window_of(self.model, self.context)

    def score(self, continuations: Sequence[Continuation], top: int = 0) -> list[list[TokenScore]]:
        return score_tokens(self.model, continuations, self.window, self.tokenizer.vocab_size, top)

    def truncation(self, lengths: Sequence[int]) -> str | None:
        """The warning to give if some of the prompts, which have these lengths, are longer than the model reads."""
        if not (cut := [length for length in lengths if self.window and length > self.window]):
            return None
        return (
            f"{len(cut):,} prompt(s), of up to {max(cut):,} tokens, are truncated: the model's context holds only "
            f"the last {self.window:,}."
        )

    def generations(
        self,
        prompts: Sequence[list[int]],
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        sampler: Sampler | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> list[Generation]:
        """A generation for each prompt, which is not started yet. The arguments are those of `Options`."""
        require_integer("max_tokens", max_tokens, 0)
        stops = [stop] if isinstance(stop, str) else list(stop)
        require(all(stops), "A stop string cannot be empty.")
        sampler = sampler or Sampling(temperature, top_k, top_p, min_p)
        penalties = Penalties(repetition_penalty, frequency_penalty, presence_penalty, logit_bias or {})
        self.check_ids(penalties.bias, "logit_bias")
        # A prompt draws the same numbers alone and in any batch, and its repeats draw others.
        seed = secrets.randbits(63) if seed is None else seed
        seeds = (derive_seed(seed, str(ids), prompts[:index].count(ids)) for index, ids in enumerate(prompts))
        generators = (torch.Generator().manual_seed(each) for each in seeds)
        return [
            Generation(ids, max_tokens, sampler, generator, Detokenizer(self.tokenizer, ids, stops), None, penalties)
            for ids, generator in zip(prompts, generators, strict=True)
        ]

    def check_ids(self, ids: Iterable[int], name: str) -> None:
        size = self.tokenizer.vocab_size
        for token in ids:
            require(
                token in range(size), f"{name} has the token id {token!r}, and ids are integers from 0 to {size - 1}."
            )

    def replies(self, prompts: Sequence[list[int]], **options: Unpack[Options]) -> list[Generation]:
        """Generations that also end at the chat template's end-of-turn token."""
        generations = self.generations(prompts, **options)
        for generation in generations:
            generation.end_of_turn = self.chat_format.end_of_turn
        return generations

    def new_batcher(self) -> ContinuousBatcher:
        return ContinuousBatcher(self.model, self.tokenizer, self.context, self.fast)

    def stream(self, generations: Sequence[Generation]) -> Iterator[tuple[Generation, str]]:
        """Decode the generations as one batch, and yield each new piece of text with its generation."""
        batcher = self.new_batcher()
        if generations:
            batcher.add(generations)
        while batcher.active:
            yield from batcher.step()

    def complete(self, generations: Sequence[Generation]) -> list[str]:
        """The whole text of each generation."""
        texts = dict.fromkeys(generations, "")
        for generation, piece in self.stream(generations):
            texts[generation] += piece
        return list(texts.values())

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        beginning: str = "",
        warn: Callable[[str], None] = log.warning,
    ) -> list[int]:
        """The ids of the messages in the chat template, with its generation prompt and the `beginning` of a tool call.

        `warn` is told of whatever is not used.
        """
        notes = Notes()
        try:
            chat = Chat(as_messages(messages, notes), to_tools(tools))
            text = self.chat_format.prompt_text(chat, template_arguments, warn)
            if beginning and (calls := self.chat_format.call_format):
                text = text.removesuffix(calls.preamble) + calls.preamble + beginning  # An argument may have put it.
            ids = self.chat_format.encode(text)
        except InputError as error:
            raise InputError(f"Cannot use this conversation: {error}") from None
        for note in notes.summary():
            if note.warning:
                warn(str(note))
        require(
            ids and unknown_id(self.tokenizer) not in set(ids) - {self.tokenizer.eot_id},
            "The conversation has characters that this model's tokenizer does not know.",
        )
        return ids

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, datetime.date.today())
