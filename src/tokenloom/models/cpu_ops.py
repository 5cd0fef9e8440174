"""Matrix products for a few rows on the CPU, compiled by numba, from which decoding steps are built.

In PyTorch, dispatch overhead takes most of such a step, and matrix-vector products fall far short of the memory
bandwidth. A matrix is a pair: its weights, float32 or int8, and a scale for each row.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor

from tokenloom.core.jit import compiler

Array = np.ndarray
Matrix = tuple[Array, Array]

_BLOCK = 32  # Rows of a matrix that a thread takes at a time.
_PARALLEL_WEIGHTS = 1 << 17  # Threads share a matrix from this many weights on.
_LOCK = threading.Lock()  # Without OpenMP, numba's pool of threads aborts on two callers.
_FASTMATH = {"reassoc", "contract"}
jit = compiler(fastmath=_FASTMATH)
threaded = compiler(fastmath=_FASTMATH, parallel=True)

# Starting numba's pool sets OpenMP's thread count, which PyTorch shares. So start it here, and restore the count.
_torch_threads = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_torch_threads)


@jit
def add_rows(weights: Array, scales: Array, x: Array, out: Array, first: int, stop: int) -> None:
    """Four rows at once share each load of x, and keep four streams from memory going."""
    for i in range(first, stop, 4):
        w0, w1 = weights[i], weights[min(i + 1, stop - 1)]
        w2, w3 = weights[min(i + 2, stop - 1)], weights[min(i + 3, stop - 1)]
        for row in range(len(x)):
            s0 = s1 = s2 = s3 = np.float32(0)
            values = x[row]
            for j in range(len(values)):
                s0 += np.float32(w0[j]) * values[j]
                s1 += np.float32(w1[j]) * values[j]
                s2 += np.float32(w2[j]) * values[j]
                s3 += np.float32(w3[j]) * values[j]
            for k, total in enumerate((s0, s1, s2, s3)):
                if i + k < stop:
                    out[row, i + k] += total * scales[i + k]


@threaded
def _add_rows_in_parallel(weights: Array, scales: Array, x: Array, out: Array) -> None:
    for block in prange((len(weights) + _BLOCK - 1) // _BLOCK):
        first = np.int64(block) * _BLOCK
        add_rows(weights, scales, x, out, first, min(first + _BLOCK, len(weights)))


@jit
def add_product(matrix: Matrix, x: Array, out: Array) -> Array:
    if matrix[0].size >= _PARALLEL_WEIGHTS:
        _add_rows_in_parallel(matrix[0], matrix[1], x, out)
    else:
        add_rows(matrix[0], matrix[1], x, out, 0, len(matrix[0]))
    return out


@jit
def product(matrix: Matrix, x: Array) -> Array:
    return add_product(matrix, x, np.zeros((len(x), len(matrix[0])), np.float32))


@jit
def exp(x: float) -> np.float32:
    """exp(x) to float32's precision, in a form that vectorizes: a series for x / 256, squared 8 times."""
    r = min(max(np.float64(x), -80.0), 80.0) / 256
    y = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    for _ in range(8):
        y *= y
    return np.float32(y)


@contextlib.contextmanager
def threads_for(largest: int) -> Iterator[None]:
    """Products may be computed inside this, on PyTorch's number of threads. `largest` is the most weights of any."""
    with _LOCK:
        if largest >= _PARALLEL_WEIGHTS:
            numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        yield


def as_numpy(tensor: Tensor | None) -> Array:
    return np.empty(0, np.float32) if tensor is None else tensor.detach().contiguous().numpy()


def as_matrix(module: Any) -> Matrix:
    if hasattr(module, "levels"):
        return as_numpy(module.levels), as_numpy(module.scales)
    return as_numpy(module.weight), np.ones(len(module.weight), np.float32)
