"""Float32 matmuls through oneDNN. It has twice the speed of PyTorch's own on AMD with AVX-512, and less elsewhere.

The operator is private to PyTorch. So it is tried before its first use, and MKL takes over if it has changed.
"""

import contextlib
import functools
import platform
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom.core.resources import is_onednn_faster

_MIN_MULTIPLIES = 1 << 20  # Below this, oneDNN's overhead outweighs its speed.

_preferred = is_onednn_faster()


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")  # noqa: SLF001


def is_chosen(multiplies: int) -> bool:
    return _preferred and multiplies >= _MIN_MULTIPLIES and works()


@functools.cache
def works() -> bool:
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    x, weight = (torch.arange(6.0 * rows, device="cpu", dtype=torch.float32).view(rows, 6) for rows in (2, 3))
    try:
        return torch.equal(matmul(x, weight), x @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


@contextlib.contextmanager
def preferring(preferred: bool) -> Iterator[None]:
    """The two libraries round differently, so a run keeps the one that it began with, whatever the processor."""
    global _preferred
    before, _preferred = _preferred, preferred
    try:
        yield
    finally:
        _preferred = before
