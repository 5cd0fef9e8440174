"""Resizing by area averaging.

An image library would take half as long as decoding the frame does, and its rounding may change with its version or
with the processor. This kernel adds integers, so a robot's computer gets the very pixels that training had.
"""

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.kernels.motion import Floats, Integers, jit

Pixels = NDArray[np.uint8]


def resize(frame: Pixels, height: int, width: int) -> Pixels:
    """(H, W, 3) to (height, width, 3). Each new pixel is the mean of the area that it covers."""
    if frame.shape[:2] == (height, width):
        return frame
    rows = np.ascontiguousarray(frame).reshape(len(frame), -1)
    rows.flags.writeable = False  # numba would compile the kernel once more for arrays that are writeable.
    return _area_means(rows, height, width)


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
