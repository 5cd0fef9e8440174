"""Texts in the making, decoded as one batch that they may join and leave at any step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn

from tokenloom.core.errors import InputError
from tokenloom.inference.text.decoders import CachedDecoder, PlainDecoder, quick_step
from tokenloom.inference.text.detokenize import TextStream
from tokenloom.inference.text.sampling import Sampler
from tokenloom.models.base import StatefulModel
from tokenloom.text.tokenizer import Tokenizer, unknown_id


@dataclass(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    generator: torch.Generator
    stream: TextStream
    end_of_turn: int | None = None  # It ends a reply, as the tokenizer's own ends do any text.
    written: int = 0
    ending: Literal["stop", "length"] | None = None
    cancelled: bool = False  # Another thread may set it, and the job ends at the next step.


class Writer:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer, context: int | None, quick: bool) -> None:
        device = next(model.parameters()).device
        self._decoder: CachedDecoder | PlainDecoder
        if isinstance(model, StatefulModel):
            self._decoder = CachedDecoder(model, quick_step(model) if quick else model, device)
        else:
            self._decoder = PlainDecoder(model, context, device)
        self._size, self._ends = tokenizer.vocab_size, getattr(tokenizer, "stop_ids", {tokenizer.eot_id})
        self._unknown = None if unknown_id(tokenizer) in self._ends else unknown_id(tokenizer)
        self.jobs: list[Job] = []

    @torch.no_grad()
    def add(self, jobs: Sequence[Job]) -> None:
        self._decoder.add([job.prompt for job in jobs], max(job.max_tokens for job in jobs), keep=bool(self.jobs))
        self.jobs += jobs

    @torch.no_grad()
    def step(self) -> list[tuple[Job, str]]:
        """One more token for each job. Gives each with its new text, which may be none; those that end, leave."""
        logits = self._decoder.logits[:, : self._size].float().cpu()
        if np.isnan(logits.numpy()).any():
            raise InputError("The model's logits are not numbers: its training diverged. Use an earlier checkpoint.")
        if self._unknown is not None:  # It stands for no text.
            logits[:, self._unknown] = -torch.inf
        tokens, pieces = {}, []
        for row, (job, own) in enumerate(zip(self.jobs, logits.unbind(), strict=True)):
            piece = ""
            if job.cancelled:
                job.ending = "stop"
            elif job.written < job.max_tokens:
                token = tokens[row] = int(job.sampler(own, job.generator))
                job.written += 1
                ended = token in self._ends or token == job.end_of_turn
                piece = "" if ended else job.stream.push(token)
                job.ending = "stop" if ended or job.stream.stopped else None
            if not job.ending and job.written == job.max_tokens:
                job.ending = "length"
            pieces.append((job, piece + job.stream.flush() if job.ending else piece))
        tokens = {row: token for row, token in tokens.items() if not self.jobs[row].ending}
        self.jobs = [self.jobs[row] for row in tokens]
        if tokens:
            self._decoder.advance(tokens)
        return pieces
