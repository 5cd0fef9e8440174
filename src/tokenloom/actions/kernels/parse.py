"""Kernels for detokenization and constrained decoding: the cells that tokens stand for, and which may come next.

The *cursor* of a chunk is the parser's state, an integer array (arms, STEPS + 2 * dims). Each arm's row holds its
POSITION in its string of cells, the PENDING magnitude of an unfinished escape, the last step of each dimension
(from column STEPS), and the sum of each dimension's steps.
"""

from typing import NamedTuple

import numpy as np

from tokenloom.actions.kernels.motion import Integers, jit
from tokenloom.actions.kernels.segment import DIGITS, ESCAPE_TOKENS, MAX_DIGITS, PLUS, Arms, next_arm
from tokenloom.core.arithmetic import ceil_div

POSITION, PENDING, STEPS = range(3)  # The columns of a cursor.
LOW, HIGH, CARRY = range(3)  # The columns of `Rules.bounds`.

_ceil_div = jit(ceil_div)


class Rules(NamedTuple):
    """The tables of the grammar: the cells of each token id, and the bounds on each arm's steps."""

    offsets: Integers  # Token i is the cells values[offsets[i] : offsets[i + 1]].
    values: Integers
    nonzero_offsets: Integers
    nonzeros: Integers  # The indices, within each token, of its cells that are not zero. Only those need a check.
    sizes: Integers  # The sum of the absolute values of each token's cells.
    bounds: Integers  # (arms, dims, 3): the lowest and the highest step, and 1 if a cell adds to the last one.


@jit
def _in_bounds(bounds: Integers, dim: int, before: int, value: int) -> bool:
    """Whether the cell `value`, after the step `before`, gives a step within the bounds.

    A step that is already too large may stay so. A cell of zero thus always fits, and the grammar has no dead ends.
    """
    before *= bounds[dim, CARRY]
    return min(bounds[dim, LOW], before) <= before + value <= max(bounds[dim, HIGH], before)


@jit
def _mask_steps(rules: Rules, arm: int, own: Integers, dims: int, left: int, first: int, allowed: np.ndarray) -> None:
    """Clear allowed[i] if the token `first + i` takes a step out of bounds within the chunk's `left` cells."""
    offsets, values, nonzero_offsets, nonzeros, sizes, every_bound = rules
    bounds, steps = every_bound[arm], own[STEPS : STEPS + dims].copy()
    # A token whose cells add up to no more than this cannot leave the bounds, wherever they fall.
    slack = DIGITS**MAX_DIGITS
    for each in range(dims):
        before = steps[each] * bounds[each, CARRY]
        slack = min(slack, before - bounds[each, LOW], bounds[each, HIGH] - before)
    phase = np.uint32(own[POSITION] % dims)
    for i in range(len(allowed)):
        if not allowed[i] or sizes[first + i] <= slack:
            continue
        start, stop = nonzero_offsets[first + i], nonzero_offsets[first + i + 1]
        for entry in range(start, stop):
            dim = np.uint32(phase + nonzeros[entry]) % np.uint32(dims)  # A 32-bit remainder is the quickest.
            value = values[offsets[first + i] + nonzeros[entry]]
            allowed[i] &= nonzeros[entry] >= left or _in_bounds(bounds, dim, steps[dim], value)
            steps[dim] += value
        for entry in range(start, stop):  # Restore the steps for the next candidate.
            dim = np.uint32(phase + nonzeros[entry]) % np.uint32(dims)
            steps[dim] = own[STEPS + dim]


@jit
def _escape_fits(kind: int, bounds: Integers, own: Integers, dim: int) -> bool:
    """Whether this token of an escape may come next. A digit may if a sign could follow it at once."""
    size = own[PENDING] * DIGITS + kind if kind < DIGITS else own[PENDING]
    up, down = _in_bounds(bounds, dim, own[STEPS + dim], size), _in_bounds(bounds, dim, own[STEPS + dim], -size)
    return 0 < size < DIGITS**MAX_DIGITS and (up or down if kind < DIGITS else up if kind == PLUS else down)


@jit
def take(rules: Rules, arms: Arms, cursor: Integers, token: int, cells: Integers) -> bool:
    """Advance the cursor over a token, and write the token's cells into `cells`. Returns False if it does not fit."""
    arm = next_arm(arms, cursor[:, POSITION], len(cells))
    if arm < 0 or not arms.firsts[arm] <= token < arms.stops[arm]:
        return False
    own, dims, bounds, kind = cursor[arm], arms.dims[arm], rules.bounds[arm], token - arms.firsts[arm]
    start, dim = rules.offsets[token], own[POSITION] % dims
    count = min(rules.offsets[token + 1] - start, len(cells) * dims - own[POSITION])
    if kind >= ESCAPE_TOKENS:
        fits = np.full(1, not own[PENDING])
        _mask_steps(rules, arm, own, dims, count, token, fits)
        if not fits[0]:
            return False
    elif not _escape_fits(kind, bounds, own, dim):
        return False
    elif kind < DIGITS:
        own[PENDING] = own[PENDING] * DIGITS + kind
        return True
    for i in range(max(1, count)):  # An escape's sign has no cells of its own, and writes the pending one.
        value = rules.values[start + i] if count else own[PENDING] if kind == PLUS else -own[PENDING]
        frame, dim = divmod(own[POSITION], dims)
        if arms.columns[arm, dim] >= 0:
            cells[frame, arms.columns[arm, dim]] = value
        own[STEPS + dim] = own[STEPS + dim] * bounds[dim, CARRY] + value
        own[STEPS + len(bounds) + dim] += own[STEPS + dim]
        own[POSITION] += 1
    own[PENDING] = 0
    return True


@jit
def read(
    rules: Rules, arms: Arms, cursors: Integers, ids: Integers, id_offsets: Integers, cells: Integers, offsets: Integers
) -> int:
    """Parse the ids of each chunk. Returns the index in `ids` of the first that does not fit, or -1."""
    for chunk in range(len(cursors)):
        cursor, chunk_cells = cursors[chunk], cells[offsets[chunk] : offsets[chunk + 1]]
        for place in range(id_offsets[chunk], id_offsets[chunk + 1]):
            if not take(rules, arms, cursor, ids[place], chunk_cells):
                return place
    return -1


@jit
def trace(rules: Rules, arms: Arms, cursor: Integers, ids: Integers, frames: int) -> Integers:
    """The cursor before each of a chunk's ids, (len(ids), *cursor.shape), for teacher forcing."""
    cursors, cells = np.empty((len(ids), *cursor.shape), np.int64), np.empty((frames, arms.columns.max() + 1), np.int64)
    for place, token in enumerate(ids):
        cursors[place] = cursor
        take(rules, arms, cursor, token, cells)
    return cursors


@jit
def fewest_tokens(arms: Arms, cursor: Integers, frames: int) -> int:
    """The fewest tokens that finish the chunk, outside an escape. Hold tokens are the longest, and always fit."""
    count = 0
    for arm in range(len(cursor)):
        count += _ceil_div(frames * arms.dims[arm] - cursor[arm, POSITION], arms.spans[arm])
    return count


@jit
def mask(rules: Rules, arms: Arms, cursors: Integers, frames: int, budgets: Integers) -> np.ndarray:
    """The logit mask, (chunks, vocab_size): the ids that fit, and after which the chunk can end within its budget.

    A finished chunk allows only id 0.
    """
    offsets = rules.offsets
    allowed = np.zeros((len(cursors), len(offsets) - 1), np.bool_)
    for row, cursor in enumerate(cursors):
        arm = next_arm(arms, cursor[:, POSITION], frames)
        if arm < 0:
            allowed[row, 0] = True
            continue
        own, dims, bounds, first = cursor[arm], arms.dims[arm], rules.bounds[arm], arms.firsts[arm]
        dim, left, span = own[POSITION] % dims, frames * dims - own[POSITION], arms.spans[arm]
        # The tokens that this arm may take after the next one. No more than `left` can matter.
        spare = min(left + 1, budgets[row] - 1 - fewest_tokens(arms, cursor, frames) + _ceil_div(left, span))
        for kind in range(ESCAPE_TOKENS):
            if left - 1 <= (spare - (kind < DIGITS)) * span:
                allowed[row, first + kind] = _escape_fits(kind, bounds, own, dim)
        if not own[PENDING] and spare >= 0:
            first, stop = first + ESCAPE_TOKENS, arms.stops[arm]
            for token in range(first, stop):
                allowed[row, token] = left - (offsets[token + 1] - offsets[token]) <= spare * span
            _mask_steps(rules, arm, own, dims, left, first, allowed[row, first:stop])
    return allowed
