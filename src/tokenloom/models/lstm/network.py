"""A multi-layer LSTM language model."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.models.config import ModelConfig
from tokenloom.models.layers import Linear, linear


class LSTMState(NamedTuple):
    """Hidden and cell states, each (layers, batch, width)."""

    hidden: Tensor
    cell: Tensor

    def select(self, rows: Sequence[int]) -> "LSTMState":
        return LSTMState(self.hidden[:, list(rows)], self.cell[:, list(rows)])

    def put(self, row: int, other: "LSTMState") -> None:
        self.hidden[:, row], self.cell[:, row] = other.hidden[:, 0], other.cell[:, 0]


class LSTM(nn.Module):
    """Embeddings, LSTM layers, and a projection back to the width of the embeddings."""

    max_positions = None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.vocab_size and config.width and config.layers and config.embedding_width
        self.config = config
        narrow, wide = config.embedding_width, config.width
        self.embed_tokens = nn.Embedding(config.vocab_size, narrow)
        nn.init.normal_(self.embed_tokens.weight, std=0.1)
        # One module a layer: the dropout inside cuDNN's stacked LSTM keeps a random state of its own.
        inputs = [narrow] + [wide] * (config.layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(width, wide, batch_first=True) for width in inputs)
        self.dropout = nn.Dropout(config.dropout or 0.0)
        self.projection = Linear(wide, narrow, bias=False)
        self.lm_head = None if config.tied else Linear(narrow, config.vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def new_state(self, rows: int, capacity: int = 0) -> LSTMState:
        shape = (len(self.layers), rows, self.projection.in_features)
        return LSTMState(self.bias.new_zeros(shape), self.bias.new_zeros(shape))

    def forward(self, ids: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, LSTMState]:
        """Logits (batch, time, vocabulary), and the state after the last id. None is a zero state."""
        x, after = self.transform(self.embed_tokens(ids), state)
        return self.logits(x), after

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, (self.lm_head or self.embed_tokens).weight, self.bias)

    def transform(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, LSTMState]:
        """All that lies between the input and the output embeddings."""
        hidden, cell = state or self.new_state(len(x))
        after = []
        for layer, h, c in zip(self.layers, hidden.split(1), cell.split(1), strict=True):
            x, last = layer(self.dropout(x), (h, c))
            after.append(last)
        x = self.projection(self.dropout(x))
        return x, LSTMState(torch.cat([h for h, _ in after]), torch.cat([c for _, c in after]))
