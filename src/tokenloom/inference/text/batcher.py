"""Continuous batching: generations join and leave the batch between decoding steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from tokenloom.inference.text.decoders import CachedDecoder, PlainDecoder, decode_step
from tokenloom.inference.text.detokenize import Detokenizer
from tokenloom.inference.text.sampling import Sampler, sample_on_device, sample_on_host
from tokenloom.models.network import StatefulModel
from tokenloom.text.tokenizer import Tokenizer, unknown_id


@dataclass(eq=False)
class Generation:
    """One sequence to generate, and how far it has come."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    generator: torch.Generator
    detokenizer: Detokenizer
    end_of_turn: int | None = None  # This token ends a chat reply, beside the tokenizer's EOS ids.
    new_tokens: int = 0
    finish_reason: Literal["stop", "length"] | None = None
    cancelled: bool = False  # Another thread may set it, and the generation ends at the next step.


class ContinuousBatcher:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer, context: int | None, fast: bool) -> None:
        device = next(model.parameters()).device
        self._decoder: CachedDecoder | PlainDecoder
        if isinstance(model, StatefulModel):
            self._decoder = CachedDecoder(model, decode_step(model) if fast else model, device)
        else:
            self._decoder = PlainDecoder(model, context, device)
        self._vocab_size, self._stop_ids = tokenizer.vocab_size, getattr(tokenizer, "stop_ids", {tokenizer.eot_id})
        self._unknown = None if unknown_id(tokenizer) in self._stop_ids else unknown_id(tokenizer)
        self.active: list[Generation] = []

    @torch.no_grad()
    def add(self, generations: Sequence[Generation]) -> None:
        self._decoder.add(
            [generation.prompt for generation in generations],
            max(generation.max_tokens for generation in generations),
            keep=bool(self.active),
        )
        self.active += generations

    @torch.no_grad()
    def step(self) -> list[tuple[Generation, str]]:
        """Sample one token for each generation, and return each with its new text. Finished ones leave the batch."""
        logits = self._decoder.logits[:, : self._vocab_size].float()
        if self._unknown is not None:  # The unknown token stands for no text.
            logits[:, self._unknown] = -torch.inf
        samplers = {
            row: (generation.sampler, generation.generator)
            for row, generation in enumerate(self.active)
            if not generation.cancelled and generation.new_tokens < generation.max_tokens
        }
        tokens = sample_on_device(logits, samplers) if logits.is_cuda else sample_on_host(logits.cpu(), samplers)
        pieces = []
        for row, generation in enumerate(self.active):
            piece = ""
            if generation.cancelled:
                generation.finish_reason = "stop"
            elif row in tokens:
                token = tokens[row]
                generation.new_tokens += 1
                ended = token in self._stop_ids or token == generation.end_of_turn
                piece = "" if ended else generation.detokenizer.push(token)
                generation.finish_reason = "stop" if ended or generation.detokenizer.stopped else None
            if not generation.finish_reason and generation.new_tokens == generation.max_tokens:
                generation.finish_reason = "length"
            pieces.append((generation, piece + generation.detokenizer.flush() if generation.finish_reason else piece))
        tokens = {row: token for row, token in sorted(tokens.items()) if not self.active[row].finish_reason}
        self.active = [self.active[row] for row in tokens]
        if tokens:
            self._decoder.advance(tokens)
        return pieces
