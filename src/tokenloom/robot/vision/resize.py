"""Resizing by area averaging.

An image library would take half as long as decoding the frame does, and its rounding may change with its version or
with the processor. These kernels add integers, so a robot's computer gets the very pixels that training had.
"""

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.kernels.motion import Floats, Integers, jit

Pixels = NDArray[np.uint8]

_MAX_BLOCK_ROWS = 257  # The sum of so many bytes fits 16 bits.


def resize(frame: Pixels, height: int, width: int) -> Pixels:
    """(H, W, 3) to (height, width, 3). Each new pixel is the mean of the area that it covers."""
    if frame.shape[:2] == (height, width):
        return frame
    rows = np.ascontiguousarray(frame).reshape(len(frame), -1)
    rows.flags.writeable = False  # numba would compile the kernel once more for arrays that are writeable.
    return _resize(rows, height, width)


@jit
def _resize(rows: Pixels, height: int, width: int) -> Pixels:
    """The choice is compiled too, so that a policy's warm-up loads both kernels, whatever size its frames have."""
    old_height, old_width = rows.shape[0], rows.shape[1] // 3
    if old_height % height == 0 and old_width % width == 0 and old_height // height <= _MAX_BLOCK_ROWS:
        return _block_means(rows, height, width)
    return _area_means(rows, height, width)


@jit
def _block_means(rows: Pixels, height: int, width: int) -> Pixels:
    """Where each new pixel covers whole old ones, this gives the bytes of `_area_means` in half the time."""
    old_height, old_width = rows.shape[0], rows.shape[1] // 3
    block_height, block_width = old_height // height, old_width // width
    resized, sums = np.empty((height, width, 3), np.uint8), np.empty(3 * old_width, np.uint16)
    # One factor in place of these two would round some ties the other way.
    area, scale = height * width, 1 / (old_height * old_width)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    for y in range(height):
        sums[:] = 0
        for old_y in range(y * block_height, (y + 1) * block_height):
            row = rows[old_y]
            for i in range(len(row)):
                sums[i] += row[i]
        at = np.uint64(0)
        for x in range(width):
            red, green, blue = 0, 0, 0
            for _ in range(block_width):
                red += sums[at]
                green += sums[at + one]
                blue += sums[at + two]
                at += three
            resized[y, x, 0] = np.int32(red * area * scale + 0.5)
            resized[y, x, 1] = np.int32(green * area * scale + 0.5)
            resized[y, x, 2] = np.int32(blue * area * scale + 0.5)
    return resized


@jit
def _area_means(rows: Pixels, height: int, width: int) -> Pixels:
    """Along each axis, an old pixel is as long as the new size and a new one as the old size, so overlaps are whole."""
    old_height, old_width = rows.shape[0], rows.shape[1] // 3
    resized, scale = np.empty((height, 3 * width), np.uint8), 1 / (old_height * old_width)
    sums = np.empty(3 * (old_width + 1), np.uint32)  # The last edge falls on one more pixel, which stays 0.
    integrals = np.zeros(3 * (width + 1))  # They are whole numbers, which float64 holds exactly.
    lefts, rights = integrals[:-3], integrals[3:]
    cuts, shares = np.divmod(np.arange(1, width + 1) * old_width, width)
    for y in range(height):
        sums[:] = 0
        top, bottom = y * old_height, (y + 1) * old_height
        for old_y in range(top // height, (bottom - 1) // height + 1):
            weight, row = np.uint32(min(bottom, (old_y + 1) * height) - max(top, old_y * height)), rows[old_y]
            for i in range(len(row)):
                sums[i] += weight * row[i]
        _integrate(sums, cuts, shares, rights)
        means = resized[y]
        for i in range(len(means)):
            means[i] = np.int32((rights[i] - lefts[i]) * scale + 0.5)
    return resized.reshape(height, width, 3)


@jit
def _integrate(sums: NDArray[np.uint32], cuts: Integers, shares: Integers, integrals: Floats) -> None:
    """Integrate a row up to each new pixel's right edge, which lies `shares` into the old pixel in `cuts`."""
    width, red, green, blue = len(cuts), 0, 0, 0
    # With unsigned indices, numba does not test for negative ones.
    at, one, two, three = np.uint64(0), np.uint64(1), np.uint64(2), np.uint64(3)
    for x in range(width):
        while at < np.uint64(3 * cuts[x]):
            red += sums[at]
            green += sums[at + one]
            blue += sums[at + two]
            at += three
        first, share = np.uint64(3 * x), shares[x]
        integrals[first] = width * red + share * sums[at]
        integrals[first + one] = width * green + share * sums[at + one]
        integrals[first + two] = width * blue + share * sums[at + two]
