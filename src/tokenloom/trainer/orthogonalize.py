"""Muon's orthogonalization: push the singular values of each of (count, rows, columns) close to 1.

Each step applies a polynomial a·s + b·s³ + c·s⁵ to the singular values, by matmuls as large as the shorter side.
"""

import torch
from torch import Tensor

from tokenloom.models.layers import matmul

_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# Each is the best approximation of 1 on the range that the one before leaves, starting from [0.015, 1]. That is the
# method of Polar Express (Amsel et al., 2025). Their argument is shrunk by 2%, as a margin for rounding.
_POLAR_EXPRESS = [(7.7428, -21.5311, 15.2461), (3.3562, -2.4239, 0.4724), (2.3716, -1.6827, 0.3964)]


def newton_schulz(matrices: Tensor, in_bfloat16: bool = False) -> Tensor:
    return _iterate(matrices, _NEWTON_SCHULZ, in_bfloat16)


def polar_express(matrices: Tensor, in_bfloat16: bool = False) -> Tensor:
    """Three steps train as well as the five of `newton_schulz`."""
    return _iterate(matrices, _POLAR_EXPRESS, in_bfloat16)


def _iterate(matrices: Tensor, polynomials: list[tuple[float, float, float]], in_bfloat16: bool) -> Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.bfloat16() if in_bfloat16 else x
    for a, b, c in polynomials:
        gram = _batched_matmul(x, x)  # It is symmetric, as are its powers.
        mix = _batched_matmul(gram, gram).mul_(c).add_(gram, alpha=b)
        mix.diagonal(dim1=1, dim2=2).add_(a)
        x = _batched_matmul(mix, x.mT)
    return x.mT if tall else x


def _batched_matmul(first: Tensor, second: Tensor) -> Tensor:
    """first @ second.mT, for two stacks of matrices."""
    if first.is_cpu and first.dtype == torch.float32 and first.shape[1] >= 96:  # Others are faster as a batch.
        return torch.stack([matmul(a, b) for a, b in zip(first, second, strict=True)])
    return first @ second.mT
