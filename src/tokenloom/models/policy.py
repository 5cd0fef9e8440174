"""The network of a policy: a trunk of any family that also reads observations, and predicts only action tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.models.layers import Linear, linear
from tokenloom.models.network import Network, find_layer_matrices
from tokenloom.models.vision import Vision, VisionEncoder

Tables = tuple[Tensor, Tensor]


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    layers = Linear(inputs, hidden), nn.SiLU(), Linear(hidden, hidden), nn.SiLU(), Linear(hidden, outputs)
    return nn.Sequential(*layers)


class PolicyNetwork(nn.Module):
    """`meanings` has a row of features for each action token, which describe the motion that it stands for.

    With `motion`, an MLP adds to each token's embeddings from that row, so similar motions share what is learned.
    `widths` are those of the `observations` and `cursors` that `forward` takes. With `vision`, the keypoints of the
    cameras join the cursor at every position, so each action token is conditioned on them directly.
    """

    meanings: Tensor
    backbone_lr = 1.0
    """The learning rate of the image backbones, as a fraction of the run's."""

    def __init__(
        self, trunk: Network, meanings: np.ndarray, motion: bool, widths: tuple[int, int], vision: Vision | None
    ) -> None:
        super().__init__()
        self.trunk, width = trunk, trunk.embed_tokens.embedding_dim
        self.register_buffer("meanings", torch.from_numpy(meanings), persistent=False)
        self.motion = _mlp(meanings.shape[1], width, 2 * width) if motion else None
        self.observe = _mlp(widths[0], width, width)
        self.steer = _mlp(widths[1], 2 * width, width)
        self.vision = VisionEncoder(vision) if vision else None
        self.look = Linear(self.vision.width, 2 * width, bias=False) if self.vision else None

    def hidden_matrices(self) -> set[Tensor]:
        """The parameters that Muon updates, convolutions included. A pretrained backbone is left to AdamW."""
        matrices = self.trunk.hidden_matrices() | (find_layer_matrices(self) - set(self.trunk.parameters()))
        if self.vision is None:
            return matrices
        matrices |= {p for p in self.vision.parameters() if p.ndim == 4}
        return matrices - set(self.vision.backbones.parameters()) if self.vision.is_pretrained else matrices

    def lr_factors(self) -> dict[Tensor, float]:
        """The parameters that may learn at another rate than the rest, each with its factor."""
        return dict.fromkeys(self.vision.backbones.parameters(), self.backbone_lr) if self.vision else {}

    def see(self, images: Mapping[str, Tensor]) -> Tensor | None:
        """What the cameras add to the first layer of the cursor's MLP, (batch, 1, 2 * width). None without cameras."""
        if self.vision is None or self.look is None:
            return None
        keypoints = self.vision([images[f"camera{number}"] for number in range(len(self.vision.pools))])
        with torch.autocast(keypoints.device.type, enabled=False):
            return self.look(keypoints)[:, None]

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
        seen: Tensor | None = None,
        **images: Tensor,
    ) -> tuple[Tensor, Any]:
        """Features are (batch, time, width). Their column 0 is 1 at the positions that have them.

        In decoding, `tables` and `seen` are given, since they are the same at every step.
        """
        inputs, outputs = tables or self.tables()
        x = F.embedding(ids, inputs)
        if observations is not None:
            x = x + self.observe(observations) * observations[..., :1]
        if cursors is not None:
            first, *later = self.steer
            steering = first(cursors)
            seen = self.see(images) if seen is None else seen
            steering = steering if seen is None else steering + seen
            for layer in later:
                steering = layer(steering)
            x = x + steering * cursors[..., :1]
        hidden, state = self.trunk.transform(x, state)
        return linear(hidden, outputs), state
