"""The network of a policy: a trunk of any family that also reads observations, and predicts only action tokens."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.models.layers import Linear, linear
from tokenloom.models.network import Network

Tables = tuple[Tensor, Tensor]


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = Linear(inputs, hidden), nn.SiLU(), Linear(hidden, hidden), nn.SiLU(), Linear(hidden, outputs)
    return nn.Sequential(*layers)


class PolicyNetwork(nn.Module):
    """`meanings` has a row of features for each action token, which describe the motion that it stands for.

    With `motion`, an MLP adds to each token's embeddings from that row, so similar motions share what is learned.
    `widths` are those of the `observations` and `cursors` that `forward` takes.
    """

    meanings: Tensor

    def __init__(self, trunk: Network, meanings: np.ndarray, motion: bool, widths: tuple[int, int]) -> None:
        super().__init__()
        self.trunk, width = trunk, trunk.embed_tokens.embedding_dim
        self.register_buffer("meanings", torch.from_numpy(meanings), persistent=False)
        self.motion = _mlp(meanings.shape[1], width, 2 * width) if motion else None
        self.observe, self.steer = _mlp(widths[0], width, width), _mlp(widths[1], 2 * width, width)

    def tables(self) -> Tables:
        """The input embedding of every id, and the output embedding of each action token."""
        inputs, count = self.trunk.embed_tokens.weight, len(self.meanings)
        outputs = (self.trunk.lm_head or self.trunk.embed_tokens).weight[:count]
        if self.motion is None:
            return inputs, outputs
        read, written = self.motion(self.meanings).chunk(2, dim=1)
        return inputs + F.pad(read, (0, 0, 0, len(inputs) - count)), outputs + written

    def forward(
        self,
        ids: Tensor,
        state: Any = None,
        *,
        cursors: Tensor | None = None,
        observations: Tensor | None = None,
        tables: Tables | None = None,
    ) -> tuple[Tensor, Any]:
        """Features are (batch, time, width). Their column 0 is 1 at the positions that have them."""
        inputs, outputs = tables or self.tables()
        x = F.embedding(ids, inputs)
        for encode, features in ((self.observe, observations), (self.steer, cursors)):
            if features is not None:
                x = x + encode(features) * features[..., :1]
        hidden, state = self.trunk.transform(x, state)
        return linear(hidden, outputs), state
