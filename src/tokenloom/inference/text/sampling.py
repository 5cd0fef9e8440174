"""Choosing the next token from logits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom.core.errors import require, require_integer

Sampler = Callable[[Tensor, torch.Generator], int]
"""Maps one row of logits (vocabulary,), on the CPU, and that row's generator to a token id."""


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.temperature < float("inf"), f"temperature must be 0 or more, not {self.temperature}.")
        require(self.top_p is None or 0 < self.top_p <= 1, f"top_p must be in (0, 1], not {self.top_p}.")
        if self.top_k is not None:
            require_integer("top_k", self.top_k)

    def __call__(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature < 1e-6:  # Dividing by less could overflow, and the outcome is greedy anyway.
            return int(logits.argmax())
        ids = None
        if self.top_k or (self.top_p or 1) < 1:  # Many clients send a top_p of 1, which needs no sorting.
            logits, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        values = logits.numpy().astype(np.float64)  # For one short row, numpy's calls cost far less.
        totals = np.exp((values - values.max()) / self.temperature).cumsum()
        # The token that crosses top_p stays, so at least one does.
        total = totals[totals.searchsorted(self.top_p * totals[-1]) if self.top_p else -1]
        draw = torch.rand((), generator=generator, dtype=torch.float64).item()
        choice = int(totals.searchsorted(draw * total, "right"))
        return choice if ids is None else int(ids[choice])
