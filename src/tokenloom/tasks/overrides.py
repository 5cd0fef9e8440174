"""The objects that a user may pass to `train` in place of the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.data.examples import Datasets
from tokenloom.data.text.writer import Documents
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # A run is prepared before PyTorch is imported.
    from torch import nn

    from tokenloom.checkpoint.tensors import Optimizer
    from tokenloom.tasks.objectives import Objective


@dataclass(frozen=True)
class Overrides:
    """Each that is None is built from the settings. `train` describes them."""

    documents: Documents | None = None
    datasets: Datasets | None = None
    tokenizer: Tokenizer | None = None
    model: nn.Module | None = None
    objective: Objective | None = None
    optimizer: Callable[[nn.Module], Optimizer] | None = None

    @property
    def has_data(self) -> bool:
        return self.documents is not None or self.datasets is not None
