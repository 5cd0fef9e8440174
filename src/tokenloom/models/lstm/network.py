"""A multi-layer LSTM language model."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.core.errors import require
from tokenloom.models.config import ModelConfig
from tokenloom.models.layers import Linear, linear
from tokenloom.models.lstm.family import LSTMShape
from tokenloom.models.network import Network


class LSTMState(NamedTuple):
    """Hidden and cell states, each (layers, batch, width)."""

    hidden: Tensor
    cell: Tensor

    def select(self, rows: Sequence[int]) -> "LSTMState":
        return LSTMState(self.hidden[:, list(rows)], self.cell[:, list(rows)])

    def put(self, row: int, other: "LSTMState") -> None:
        self.hidden[:, row], self.cell[:, row] = other.hidden[:, 0], other.cell[:, 0]


class LSTM(Network):
    """Embeddings, LSTM layers, and a projection back to the width of the embeddings."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape = LSTMShape.of(config)
        narrow, wide = shape.embedding_width, shape.width
        self.embed_tokens = nn.Embedding(shape.vocab_size, narrow)
        nn.init.normal_(self.embed_tokens.weight, std=0.1)
        # One module a layer: the dropout inside cuDNN's stacked LSTM keeps a random state of its own.
        inputs = [narrow] + [wide] * (shape.layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(width, wide, batch_first=True) for width in inputs)
        self.dropout = nn.Dropout(shape.dropout)
        self.projection = Linear(wide, narrow, bias=False)
        self.lm_head = None if shape.tied else Linear(narrow, shape.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(shape.vocab_size))

    def new_state(self, rows: int, capacity: int = 0) -> LSTMState:
        size = (len(self.layers), rows, self.projection.in_features)
        return LSTMState(self.bias.new_zeros(size), self.bias.new_zeros(size))

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, (self.lm_head or self.embed_tokens).weight, self.bias)

    def transform(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, LSTMState]:
        """A state of None is all zeros."""
        hidden, cell = state or self.new_state(len(x))
        after = []
        # Autocast runs cuDNN's LSTM in float16 even when it is asked for bfloat16. Large gradients of a summed loss
        # would overflow there, and small ones vanish, so on a GPU these layers keep the dtype of their weights.
        casts = torch.is_autocast_enabled("cuda")
        with torch.autocast("cuda", enabled=False) if casts else contextlib.nullcontext():
            for layer, h, c in zip(self.layers, hidden.split(1), cell.split(1), strict=True):
                x, last = layer(self.dropout(x).to(self.bias.dtype), (h, c))
                after.append(last)
        x = self.projection(self.dropout(x))
        return x, LSTMState(torch.cat([h for h, _ in after]), torch.cat([c for _, c in after]))

    def for_inference(self) -> nn.Module:
        return Stepper(self)


class Stepper(nn.Module):
    """The inference form of an LSTM: (ids, hidden, cell) to (last logits, hidden, cell).

    ids are (batch,) or (batch, time), logits (batch, vocabulary), and both states
    (layers, batch, width). States that are not given start at zero.
    """

    def __init__(self, network: LSTM) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, ids: Tensor, hidden: Tensor | None = None, cell: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        require((hidden is None) == (cell is None), "Give both the hidden and the cell state, or neither.")
        logits, state = self.network(ids.reshape(len(ids), -1), None if hidden is None else (hidden, cell))
        return logits[:, -1], state.hidden, state.cell
