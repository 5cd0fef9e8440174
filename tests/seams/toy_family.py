"""A toy model family: an MLP on the running sum of the embeddings. The test copies this into tokenloom/models/."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn

from tokenloom.models.config import Size
from tokenloom.models.family import ModelFamily, Shape
from tokenloom.models.layers import Linear
from tokenloom.models.network import Network


@dataclass
class RunningSum:
    total: torch.Tensor  # (batch, 1, width)

    def select(self, rows):
        return RunningSum(self.total[list(rows)])

    def put(self, row, other):
        self.total[row] = other.total[0]


class BagOfTokens(Network):
    def __init__(self, config):
        super().__init__(config)
        shape = Shape.of(config)
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.width)
        nn.init.normal_(self.embed_tokens.weight, std=0.1)
        self.up_proj, self.down_proj = Linear(shape.width, shape.width), Linear(shape.width, shape.width)
        self.lm_head = None

    def new_state(self, rows, capacity):
        return RunningSum(self.embed_tokens.weight.new_zeros(rows, 1, self.embed_tokens.embedding_dim))

    def transform(self, x, state=None):
        totals = x.cumsum(dim=1) + (state.total if state else 0)
        return x + self.down_proj(self.up_proj(totals).relu()), RunningSum(totals[:, -1:].clone())


class BagFamily(ModelFamily):
    network = f"{__name__}:BagOfTokens"
    sizes = dict.fromkeys(get_args(Size), (1, 64, 8))

    def count_parameters(self, config):
        shape = Shape.of(config)
        return shape.width * (shape.vocab_size + 2 * (shape.width + 1))
