"""Continuous batching: generations join and leave the batch between decoding steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import nn

from tokenloom.inference.text.decoders import CachedDecoder, PlainDecoder, decode_step
from tokenloom.inference.text.detokenize import Detokenizer
from tokenloom.inference.text.penalties import Penalties
from tokenloom.inference.text.sampling import Sampler, sample_on_device, sample_on_host
from tokenloom.inference.text.scoring import Continuation, TokenScore, read_scores, score_tokens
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
    penalties: Penalties = field(default_factory=Penalties)
    top_logprobs: int | None = None  # With a number, each token is scored, and so are that many of the likeliest.
    scores_prompt: bool = False
    ids: list[int] = field(default_factory=list)  # The new tokens, with the one that ended the text.
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)  # They begin at the prompt's second token.
    met_end_token: bool = False
    finish_reason: Literal["stop", "length"] | None = None
    cancelled: bool = False  # Another thread may set it, and the generation ends at the next step.


def window_of(model: nn.Module, context: int | None) -> int | None:
    """The most tokens that the model reads at once, or None for any number."""
    return model.max_positions if isinstance(model, StatefulModel) else context


class ContinuousBatcher:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer, context: int | None, fast: bool) -> None:
        device = next(model.parameters()).device
        self._model, self._window = model, window_of(model, context)
        self._decoder: CachedDecoder | PlainDecoder
        if isinstance(model, StatefulModel):
            self._decoder = CachedDecoder(model, decode_step(model) if fast else model, device)
        else:
            self._decoder = PlainDecoder(model, context, device)
        self._vocab_size = tokenizer.vocab_size
        self._stop_ids = getattr(tokenizer, "stop_ids", {tokenizer.eot_id})
        self._unknown = None if unknown_id(tokenizer) in self._stop_ids else unknown_id(tokenizer)
        self.active: list[Generation] = []

    @torch.no_grad()
    def add(self, generations: Sequence[Generation]) -> None:
        self._score_prompts([generation for generation in generations if generation.scores_prompt])
        self._decoder.add(
            [generation.prompt for generation in generations],
            max(generation.max_tokens for generation in generations),
            keep=bool(self.active),
        )
        self.active += generations

    @torch.no_grad()
    def step(self) -> list[tuple[Generation, str]]:
        """Sample one token for each generation, and return each with its new text. Finished ones leave the batch."""
        tokens = self._sample()
        pieces = []
        for row, generation in enumerate(self.active):
            piece = ""
            if generation.cancelled:
                generation.finish_reason = "stop"
            elif row in tokens:
                token = tokens[row]
                generation.ids.append(token)
                generation.met_end_token = ended = token in self._stop_ids or token == generation.end_of_turn
                piece = "" if ended else generation.detokenizer.push(token)
                generation.finish_reason = "stop" if ended or generation.detokenizer.stopped else None
            if not generation.finish_reason and len(generation.ids) == generation.max_tokens:
                generation.finish_reason = "length"
            pieces.append((generation, piece + generation.detokenizer.flush() if generation.finish_reason else piece))
        tokens = {row: token for row, token in sorted(tokens.items()) if not self.active[row].finish_reason}
        self.active = [self.active[row] for row in tokens]
        if tokens:
            self._decoder.advance(tokens)
        return pieces

    def _sample(self) -> dict[int, int]:
        """The next token of each row that needs one."""
        rows = {r: each for r, each in enumerate(self.active) if not each.cancelled and len(each.ids) < each.max_tokens}
        all_logits = self._decoder.logits.float()
        scored = [row for row, generation in rows.items() if generation.top_logprobs is not None]
        logprobs = {row: all_logits[row, None].log_softmax(-1) for row in scored}
        logits = all_logits[:, : self._vocab_size]
        for row, generation in rows.items():
            generation.penalties.apply(logits[row], generation.prompt, generation.ids)
        if self._unknown is not None:  # The unknown token stands for no text.
            logits[:, self._unknown] = -torch.inf
        samplers = {row: (generation.sampler, generation.generator) for row, generation in rows.items()}
        tokens = sample_on_device(logits, samplers) if logits.is_cuda else sample_on_host(logits.cpu(), samplers)
        for row in scored:
            rows[row].scores += read_scores(logprobs[row], [tokens[row]], self._vocab_size, rows[row].top_logprobs or 0)
        return tokens

    def _score_prompts(self, generations: Sequence[Generation]) -> None:
        prompts = [Continuation(each.prompt[:1], each.prompt[1:]) for each in generations]
        top = max((each.top_logprobs or 0 for each in generations), default=0)
        all_scores = score_tokens(self._model, prompts, self._window, self._vocab_size, top)
        for generation, scores in zip(generations, all_scores, strict=True):
            generation.prompt_scores = [replace(score, top=score.top[: generation.top_logprobs]) for score in scores]
