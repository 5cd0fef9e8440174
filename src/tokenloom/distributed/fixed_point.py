"""The one pass that adds a float32 gradient to the exact sum on a CPU. It gives the bits that PyTorch's five do."""

import numpy as np

from tokenloom.core.jit import compiler
from tokenloom.core.scalars import Array, f32, i32


@compiler()
def add_as_integers(gradient: Array, scale: np.float32, total: Array, overwrite: bool) -> np.float32:
    """Returns the largest magnitude in the gradient, or NaN. The bits of magnitudes sort as integers, with NaN last."""
    peak = i32(0)
    for index in range(len(gradient)):
        peak = max(peak, i32(f32(gradient[index]).view(np.int32) & 0x7FFFFFFF))
        value = np.int64(gradient[index] * scale)
        total[index] = value if overwrite else total[index] + value
    return i32(peak).view(np.float32)
