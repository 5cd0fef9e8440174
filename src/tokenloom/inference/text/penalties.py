"""Repetition penalties and biases, which change the logits before a token is sampled."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom.core.errors import require


@dataclass(frozen=True)
class Penalties:
    """`repetition` is that of transformers, and counts the prompt. The others are OpenAI's, and do not."""

    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(1e-6 < self.repetition < 1e6, f"repetition_penalty must be above 0, not {self.repetition}. 1 is off.")
        are_finite = all(map(math.isfinite, (self.frequency, self.presence, *self.bias.values())))
        require(are_finite, "frequency_penalty, presence_penalty and logit_bias must be finite.")

    def apply(self, logits: Tensor, prompt: Sequence[int], generated: Sequence[int]) -> None:
        """Change one row of logits in place."""
        if self.repetition != 1:
            seen = torch.tensor(list({*prompt, *generated}), device=logits.device)
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / self.repetition, values * self.repetition)
        offsets = dict(self.bias)
        if self.frequency or self.presence:
            for token, count in Counter(generated).items():
                offsets[token] = offsets.get(token, 0.0) - self.frequency * count - self.presence
        if offsets:
            logits[list(offsets)] += logits.new_tensor(list(offsets.values()))
