"""The model seam."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor


class Model(Protocol):
    """A `torch.nn.Module` that predicts each next token. This much is enough to train and generate."""

    def __call__(self, ids: Tensor, state: Any = None, /) -> tuple[Tensor, Any]:
        """Map ids (batch, time) to logits (batch, time, vocabulary) and the state after them."""


class State(Protocol):
    """What a model remembers of each row of a batch. Only its rows are visible to callers."""

    def select(self, rows: Sequence[int]) -> Self:
        """The state of these rows alone."""

    def put(self, row: int, other: Self) -> None:
        """Replace one row by the only row of `other`."""


@runtime_checkable
class StatefulModel(Model, Protocol):
    """A model that generates without reading its past again."""

    max_positions: int | None
    """How many tokens a state can hold, or None for any number."""

    def new_state(self, rows: int, capacity: int) -> State:
        """An empty state for `rows` sequences of at most `capacity` tokens."""
