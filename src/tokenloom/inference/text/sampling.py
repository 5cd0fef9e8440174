"""Choosing the next token from logits."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom.core.errors import InputError, require, require_integer

Sampler = Callable[[Tensor, torch.Generator], int]
"""Maps one row of logits (vocabulary,), on the CPU, and that row's generator to a token id."""

_GREEDY_BELOW = 1e-6  # Dividing by a lower temperature could overflow, and the outcome is greedy anyway.
NOT_NUMBERS = "The model's logits are not numbers: its training diverged. Use an earlier checkpoint."


@dataclass(frozen=True)
class Sampling:
    """Temperature, then top-k, then top-p, then min-p. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.temperature < float("inf"), f"temperature must be 0 or more, not {self.temperature}.")
        require(self.top_p is None or 0 < self.top_p <= 1, f"top_p must be in (0, 1], not {self.top_p}.")
        require(self.min_p is None or 0 <= self.min_p <= 1, f"min_p must be in [0, 1], not {self.min_p}.")
        if self.top_k is not None:
            require_integer("top_k", self.top_k)

    def __call__(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        ids = None
        if self._sorts:
            logits, ids = logits.topk(min(self.top_k or len(logits), len(logits)))
        values = logits.numpy().astype(np.float64)  # For one short row, numpy's calls cost far less.
        weights = np.exp((values - values.max()) / self.temperature)
        totals = weights.cumsum()
        # The token that crosses top_p stays, so at least one does.
        total = totals[totals.searchsorted(self.top_p * totals[-1]) if self.top_p else -1]
        if self.min_p:  # The likeliest token has a weight of 1.
            totals = np.where(weights >= self.min_p, weights, 0).cumsum()
            total = min(total, totals[-1])
        choice = int(totals.searchsorted(_draw(generator) * total, "right"))
        return choice if ids is None else int(ids[choice])

    def choose(self, logits: Tensor, generators: list[torch.Generator]) -> Tensor:
        """The same choice for each row of logits (rows, vocabulary), made on their device without a host sync."""
        if self.temperature < _GREEDY_BELOW:
            return logits.argmax(1)
        ids = None
        if self._sorts:  # `topk` may order ties, which are common in bfloat16, by the size of the batch.
            logits, ids = (each[:, : self.top_k] for each in logits.sort(dim=1, descending=True, stable=True))
        weights = ((logits.double() - logits.amax(1, keepdim=True)) / self.temperature).exp()
        # A GPU's running sum of floats depends on the batch and on timing. One of integers does not.
        totals = (weights * 2.0**32).long().cumsum(1).double()
        total, last = totals[:, -1:], totals.shape[1] - 1
        if self.top_p:
            total = totals.gather(1, torch.searchsorted(totals, self.top_p * total).clamp(max=last))
        if self.min_p:
            totals = (weights * 2.0**32 * (weights >= self.min_p)).long().cumsum(1).double()
            total = torch.minimum(total, totals[:, -1:])
        draws = torch.tensor([[_draw(generator)] for generator in generators], dtype=torch.float64)
        # NaN gives any index, and one out of range would end all use of the GPU.
        choices = torch.searchsorted(totals, draws.to(total.device, non_blocking=True) * total, right=True)
        choices = choices.clamp(max=last)
        return (choices if ids is None else ids.gather(1, choices))[:, 0]

    @property
    def _sorts(self) -> bool:
        return bool(self.top_k) or (self.top_p or 1) < 1  # Many clients send a top_p of 1, which needs no sorting.


Samplers = Mapping[int, tuple[Sampler, torch.Generator]]
"""The sampler and the generator of each row that needs a token."""


def sample_on_host(logits: Tensor, samplers: Samplers) -> dict[int, int]:
    """A token for each row of `samplers`, from logits (rows, vocabulary) on the CPU."""
    if np.isnan(logits.numpy()).any():
        raise InputError(NOT_NUMBERS)
    rows = logits.unbind()
    return {row: int(sampler(rows[row], generator)) for row, (sampler, generator) in samplers.items()}


def sample_on_device(logits: Tensor, samplers: Samplers) -> dict[int, int]:
    """The same from logits on a GPU. Only the tokens go to the host, and the rows of a user's own sampler."""
    groups: dict[Sampling, list[int]] = defaultdict(list)
    own = {}
    for row, (sampler, generator) in samplers.items():
        if type(sampler) is Sampling:
            groups[sampler].append(row)
        else:
            own[row] = sampler, generator
    chosen = [
        sampling.choose(torch.stack([logits[row] for row in rows]), [samplers[row][1] for row in rows])
        for sampling, rows in groups.items()
    ]
    diverged, *tokens = torch.cat([logits.isnan().any().long()[None], *chosen]).tolist()  # The step's host sync.
    if diverged:
        raise InputError(NOT_NUMBERS)
    by_row = dict(zip((row for rows in groups.values() for row in rows), tokens, strict=True))
    return by_row | {row: int(sampler(logits[row].cpu(), generator)) for row, (sampler, generator) in own.items()}


def _draw(generator: torch.Generator) -> float:
    """Generators are on the CPU, so a seed gives the same numbers for any device."""
    return torch.rand((), generator=generator, dtype=torch.float64).item()
