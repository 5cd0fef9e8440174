"""A model and its tokenizer, ready to write."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack, overload

import torch
from torch import nn

from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.core.seeds import derive_seed
from tokenloom.infer.decoding import CachedDecoder, PlainDecoder, quick_step
from tokenloom.infer.sampling import Sampler, Sampling
from tokenloom.infer.streaming import TextStream
from tokenloom.models.base import StatefulModel
from tokenloom.text.tokenizer import Tokenizer, encode_prompt, unknown_id


class Options(TypedDict, total=False):
    """The options of `generate` and `stream`."""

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
        texts = [""] * len(prompts)
        for index, piece in self._write(prompts, **options) if prompts else ():
            texts[index] += piece
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: str = "", **options: Unpack[Options]) -> Iterator[str]:
        """The continuation in pieces, as it is written. They join to what `generate` returns."""
        return (piece for _, piece in self._write([prompt], **options) if piece)

    @torch.no_grad()
    def _write(
        self,
        prompts: Sequence[str],
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
        sampler: Sampler | None = None,
    ) -> Iterator[tuple[int, str]]:
        require_integer("max_tokens", max_tokens, 0)
        stops = [stop] if isinstance(stop, str) else list(stop)
        require(all(stops), "A stop string cannot be empty.")
        sampler = sampler or Sampling(temperature, top_k, top_p)
        encoded = [encode_prompt(self.tokenizer, prompt) for prompt in prompts]
        streams = [TextStream(self.tokenizer, ids, stops) for ids in encoded]
        # A prompt draws the same numbers alone and in any batch, and its repeats draw others.
        seed = secrets.randbits(63) if seed is None else seed
        seeds = (derive_seed(seed, prompt, prompts[:index].count(prompt)) for index, prompt in enumerate(prompts))
        generators = [torch.Generator().manual_seed(each) for each in seeds]

        active = list(range(len(prompts)))
        decoder = self._decoder(encoded, max_tokens)
        for count in range(1, max_tokens + 1):
            tokens = {}
            for row, (index, logits) in enumerate(zip(active, self._writable(decoder.logits), strict=True)):
                token = int(sampler(logits, generators[index]))
                if token != self.tokenizer.eot_id:
                    yield index, streams[index].push(token)
                    if not streams[index].stopped:
                        tokens[row] = token
            active = [active[row] for row in tokens]
            if not active or count == max_tokens:
                break
            decoder.advance(tokens)
        yield from enumerate(stream.flush() for stream in streams)

    def _decoder(self, prompts: Sequence[list[int]], room: int) -> CachedDecoder | PlainDecoder:
        device = next(self.model.parameters()).device
        if isinstance(self.model, StatefulModel):
            return CachedDecoder(
                self.model, quick_step(self.model) if self._quick else self.model, prompts, room, device
            )
        return PlainDecoder(self.model, prompts, self.context, device)

    def _writable(self, logits: torch.Tensor) -> torch.Tensor:
        """The logits on the CPU, without the tokens that stand for no text."""
        logits = logits[:, : self.tokenizer.vocab_size].float().cpu()
        if logits.isnan().any():
            raise InputError("The model's logits are not numbers: its training diverged. Use an earlier checkpoint.")
        if (unknown := unknown_id(self.tokenizer)) not in (None, self.tokenizer.eot_id):
            logits[:, unknown] = -torch.inf
        return logits
