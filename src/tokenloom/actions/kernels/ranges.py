"""A kernel for constrained decoding that bounds the positions of a first-order arm, and not only its steps."""

import numpy as np

from tokenloom.actions.kernels.motion import Integers, jit
from tokenloom.actions.kernels.parse import PENDING, POSITION, STEPS, Rules
from tokenloom.actions.kernels.segment import DIGITS, ESCAPE_TOKENS, PLUS

LOWEST, HIGHEST, LARGEST_STEP = range(3)  # The last axis of `limits`, in grid units from the chunk's origin.


@jit
def _fits(limit: Integers, position: int, step: int) -> bool:
    return abs(step) <= limit[LARGEST_STEP] and limit[LOWEST] <= position + step <= limit[HIGHEST]


@jit
def narrow_mask(rules: Rules, cursors: Integers, limits: Integers, allowed: np.ndarray) -> None:
    """Clear the ids of a logit mask that would leave `limits`, (frames, dims, 3). The codec must have a single arm.

    Cells of zero are not checked. They cannot leave the limits if the first frame's range holds the origin, and lies
    within that of the later frames. The hold token thus always fits, and the grammar still has no dead ends.
    """
    frames, dims = limits.shape[:2]
    for row in range(len(cursors)):
        own = cursors[row, 0]
        start, positions = own[POSITION], own[STEPS + dims :]
        if start == frames * dims:
            continue
        limit, position = limits[start // dims, start % dims], positions[start % dims]
        for kind in range(ESCAPE_TOKENS):  # A digit may come if a sign could follow it at once.
            size = own[PENDING] * DIGITS + kind if kind < DIGITS else own[PENDING]
            up, down = _fits(limit, position, size), _fits(limit, position, -size)
            allowed[row, kind] &= up or down if kind < DIGITS else up if kind == PLUS else down
        for token in range(ESCAPE_TOKENS, allowed.shape[1]):
            if not allowed[row, token]:
                continue
            moved = positions.copy()
            for index in rules.nonzeros[rules.nonzero_offsets[token] : rules.nonzero_offsets[token + 1]]:
                frame, dim = divmod(start + index, dims)
                if frame >= frames:  # The last token may overhang the chunk.
                    break
                step = rules.values[rules.offsets[token] + index]
                allowed[row, token] &= _fits(limits[frame, dim], moved[dim], step)
                moved[dim] += step
