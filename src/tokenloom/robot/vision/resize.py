"""Resizing by area averaging.

An image library would take half as long as decoding the frame does, and its rounding may change with its version or
with the processor. This kernel adds integers, so a robot's computer gets the very pixels that training had.
"""

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.kernels.motion import jit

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
    resized, sums = np.empty((height, width, 3), np.uint8), np.empty(rows.shape[1], np.uint32)
    scale = 1 / (old_height * old_width)
    for y in range(height):
        sums[:] = 0
        top, bottom = y * old_height, (y + 1) * old_height
        for old_y in range(top // height, (bottom - 1) // height + 1):
            weight, row = np.uint32(min(bottom, (old_y + 1) * height) - max(top, old_y * height)), rows[old_y]
            for i in range(len(sums)):
                sums[i] += weight * row[i]
        old_x, position = 0, 0
        for x in range(width):
            red, green, blue, right = 0, 0, 0, (x + 1) * old_width
            while position < right:
                edge = (old_x + 1) * width
                overlap = min(right, edge) - position
                red += overlap * sums[3 * old_x]
                green += overlap * sums[3 * old_x + 1]
                blue += overlap * sums[3 * old_x + 2]
                position += overlap
                old_x += position == edge
            resized[y, x, 0] = int(red * scale + 0.5)
            resized[y, x, 1] = int(green * scale + 0.5)
            resized[y, x, 2] = int(blue * scale + 0.5)
    return resized
