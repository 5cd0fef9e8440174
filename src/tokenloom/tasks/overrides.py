"""The objects that a user may pass from Python in place of the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A run is prepared before PyTorch is imported.
    from torch import nn

    from tokenloom.checkpoint.tensors import Optimizer
    from tokenloom.data.examples import Examples
    from tokenloom.tasks.objectives import Objective
    from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Overrides:
    """Each part that is None is built from the settings. `train` describes them."""

    model: nn.Module | None = None
    examples: Examples | None = None
    validation_examples: Examples | None = None
    tokenizer: Tokenizer | None = None
    objective: Objective | None = None
    optimizer: Callable[[nn.Module], Optimizer] | None = None

    @property
    def built_in(self) -> bool:
        return all(part is None for part in vars(self).values())
