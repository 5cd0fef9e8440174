"""Arithmetic on single numbers and rows for numba's kernels, in forms that its compiler turns into vector instructions.

NumPy has no bfloat16, so such an array comes as the int16 of its bits. `read` and `write` take that, or float32.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

Array = np.ndarray

f32, i32 = np.float32, np.int32
_inlined = register_jitable(fastmath={"contract"}, error_model="numpy")
_reordered = register_jitable(fastmath={"reassoc", "contract"})  # NaN and infinity keep their meaning.


def read(values: Array, index: int) -> np.float32:
    raise NotImplementedError("It exists only in compiled code.")


def write(values: Array, index: int, value: Any) -> None:
    raise NotImplementedError("It exists only in compiled code.")


@overload(read, strict=False)
def _read(values: Any, index: Any) -> Any:
    if values.dtype == types.float32:
        return lambda values, index: values[index]
    return lambda values, index: i32(values[index] << 16).view(np.float32)


@overload(write, strict=False)
def _write(values: Any, index: Any, value: Any) -> Any:
    def as_float32(values: Array, index: int, value: Any) -> None:
        values[index] = value

    def as_bfloat16(values: Array, index: int, value: Any) -> None:
        bits = f32(value).view(np.int32)
        values[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # This rounds to the nearest, and a tie to even.

    return as_float32 if values.dtype == types.float32 else as_bfloat16


@_inlined
def exp(x: np.float32) -> np.float32:
    """exp(x) within 3e-7, as 2^n times a series for the rest. It stays between 1e-30 and 1e30, clear of denormals."""
    x = x if x > f32(-69) else f32(-69)
    x = x if x < f32(69) else f32(69)
    n = np.rint(x * f32(1.442695))
    r = x - n * f32(0.693359375) + n * f32(2.1219444e-4)  # The two factors add up to ln 2.
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * i32((i32(n) + 127) << 23).view(np.float32)


@_reordered
def total(values: Array) -> np.float32:
    result = f32(0)
    for index in range(len(values)):
        result += read(values, index)
    return result


@_reordered
def dot(first: Array, second: Array) -> np.float32:
    result = f32(0)
    for index in range(len(first)):
        result += read(first, index) * read(second, index)
    return result


@_reordered
def weighted_dot(first: Array, second: Array, weight: Array) -> np.float32:
    result = f32(0)
    for index in range(len(first)):
        result += read(first, index) * read(second, index) * weight[index]
    return result


@_inlined
def largest(values: Array) -> np.float32:
    """The maximum, taken over integers that sort as the floats do. That of floats would not be vectorized."""
    best = i32(-(2**31))
    for index in range(len(values)):
        best = max(best, _sortable(f32(read(values, index)).view(np.int32)))
    return i32(_sortable(best)).view(np.float32)


@_inlined
def _sortable(bits: np.int32) -> np.int32:
    """Reverse the order of the negative numbers. It is its own inverse."""
    return i32(bits ^ (bits >> 31 & 0x7FFFFFFF))
