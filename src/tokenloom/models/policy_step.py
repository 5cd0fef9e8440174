"""One decoding step of a policy on the CPU, compiled by numba. It equals `PolicyNetwork.forward` on a few tokens."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from tokenloom.models.cpu_ops import Array, Matrix, add_rows, as_matrix, as_numpy, exp, jit
from tokenloom.models.network import CpuTransform
from tokenloom.models.policy import PolicyNetwork, Tables

Mlp = tuple[tuple[Matrix, Array], ...]  # The weights and the bias of each layer.


@jit
def _linear(matrix: Matrix, bias: Array, x: Array) -> Array:
    out = np.empty((len(x), len(bias)), np.float32)
    out[:] = bias
    add_rows(matrix[0], matrix[1], x, out, 0, len(bias))
    return out


@jit
def _add_mlp(mlp: Mlp, features: Array, seen: Array, x: Array) -> None:
    """Add to x (rows, time, width) the MLP of the features that are present. `seen` joins its first layer."""
    for row in range(len(x)):
        for time in np.flatnonzero(features[row, :, 0]):
            hidden = _linear(*mlp[0], features[row, time : time + 1])
            if seen.size:
                hidden += seen[row]
            for matrix, bias in mlp[1:]:
                for j in range(hidden.shape[1]):
                    hidden[0, j] /= np.float32(1) + exp(-hidden[0, j])  # SiLU
                hidden = _linear(matrix, bias, hidden)
            x[row, time] += hidden[0]


class CpuPolicyStep:
    max_tokens = 48  # Of all rows together. PyTorch's matmuls are faster on more.

    def __init__(self, network: PolicyNetwork, tables: Tables, transform: CpuTransform) -> None:
        self._transform, self._inputs = transform, as_numpy(tables[0])
        self._observe = _layers(network.observe)
        self._steer = _layers(network.steer)
        count = len(tables[1])
        self._head = (as_numpy(tables[1]), np.ones(count, np.float32)), np.zeros(count, np.float32)

    def __call__(
        self,
        ids: Array,
        state: Any,
        seen: Tensor | None,
        cursors: Array | None = None,
        observations: Array | None = None,
    ) -> Array:
        """The logits (rows, action tokens) after the last of ids (rows, time). The state is updated in place."""
        x, unseen = self._inputs[ids], np.empty((0, 0, 0), np.float32)
        if observations is not None:
            _add_mlp(self._observe, observations, unseen, x)
        if cursors is not None:
            _add_mlp(self._steer, cursors, unseen if seen is None else as_numpy(seen), x)
        return _linear(*self._head, self._transform(x, state))


def _layers(mlp: nn.Sequential) -> Mlp:
    return tuple((as_matrix(layer), as_numpy(layer.bias)) for layer in mlp if isinstance(layer, nn.Linear))
