"""The compiled reading of tokens: which may come next, and the cells that they spell.

The *cursor* of a chunk has a row for each arm: its position in its string, the magnitude of an
unfinished escape, the last step of each dimension, and the sum of each dimension's steps.
"""

from typing import NamedTuple

import numpy as np

from tokenloom.actions.cover import DIGITS, ESCAPE_TOKENS, MAX_DIGITS, PLUS, Arms, next_arm
from tokenloom.actions.motion import Integers, jit

POSITION, PENDING, STEPS = range(3)
LOW, HIGH, CARRY = range(3)


class Rules(NamedTuple):
    """What each id spells, and what each arm may do."""

    offsets: Integers
    values: Integers
    mark_offsets: Integers
    marks: Integers  # The places in each token of its cells that are not zero. Only those need a check.
    sizes: Integers  # The sum of each token's cells, without their signs.
    bounds: Integers  # (arms, dims, 3): the lowest and the highest step, and 1 if a cell adds to the last one.


@jit
def _within(bounds: Integers, dim: int, before: int, value: int) -> bool:
    """A step that is already too large may stay so. A cell of zero thus always fits, and no end is dead."""
    before *= bounds[dim, CARRY]
    return min(bounds[dim, LOW], before) <= before + value <= max(bounds[dim, HIGH], before)


@jit
def _sift(rules: Rules, arm: int, state: Integers, dims: int, left: int, first: int, allowed: np.ndarray) -> None:
    """Of the ids from `first` on that are `allowed`, forbid those with a step out of bounds in the `left` cells."""
    offsets, values, mark_offsets, marks, sizes, every_bound = rules
    bounds, steps = every_bound[arm], state[STEPS : STEPS + dims].copy()
    # A token whose cells add up to no more than this cannot leave the bounds, wherever they fall.
    slack = DIGITS**MAX_DIGITS
    for each in range(dims):
        before = steps[each] * bounds[each, CARRY]
        slack = min(slack, before - bounds[each, LOW], bounds[each, HIGH] - before)
    phase = np.uint32(state[POSITION] % dims)
    for i in range(len(allowed)):
        if not allowed[i] or sizes[first + i] <= slack:
            continue
        start, stop = mark_offsets[first + i], mark_offsets[first + i + 1]
        for mark in range(start, stop):
            dim, value = np.uint32(phase + marks[mark]) % np.uint32(dims), values[offsets[first + i] + marks[mark]]
            allowed[i] &= marks[mark] >= left or _within(bounds, dim, steps[dim], value)
            steps[dim] += value
        for mark in range(start, stop):
            dim = np.uint32(phase + marks[mark]) % np.uint32(dims)
            steps[dim] = state[STEPS + dim]


@jit
def _escape_fits(kind: int, bounds: Integers, state: Integers, dim: int) -> bool:
    """A digit fits if a sign could follow it at once."""
    size = state[PENDING] * DIGITS + kind if kind < DIGITS else state[PENDING]
    up, down = _within(bounds, dim, state[STEPS + dim], size), _within(bounds, dim, state[STEPS + dim], -size)
    return 0 < size < DIGITS**MAX_DIGITS and (up or down if kind < DIGITS else up if kind == PLUS else down)


@jit
def take(rules: Rules, arms: Arms, cursor: Integers, token: int, cells: Integers) -> bool:
    """Move the cursor over a token, and write what it spells into its chunk's cells. False if it does not fit."""
    arm = next_arm(arms, cursor[:, POSITION], len(cells))
    if arm < 0 or not arms.firsts[arm] <= token < arms.stops[arm]:
        return False
    state, dims, bounds, kind = cursor[arm], arms.dims[arm], rules.bounds[arm], token - arms.firsts[arm]
    start, dim = rules.offsets[token], state[POSITION] % dims
    count = min(rules.offsets[token + 1] - start, len(cells) * dims - state[POSITION])
    if kind >= ESCAPE_TOKENS:
        fits = np.full(1, not state[PENDING])
        _sift(rules, arm, state, dims, count, token, fits)
        if not fits[0]:
            return False
    elif not _escape_fits(kind, bounds, state, dim):
        return False
    elif kind < DIGITS:
        state[PENDING] = state[PENDING] * DIGITS + kind
        return True
    for i in range(max(1, count)):
        value = rules.values[start + i] if count else state[PENDING] if kind == PLUS else -state[PENDING]
        frame, dim = divmod(state[POSITION], dims)
        if arms.columns[arm, dim] >= 0:
            cells[frame, arms.columns[arm, dim]] = value
        state[STEPS + dim] = state[STEPS + dim] * bounds[dim, CARRY] + value
        state[STEPS + len(bounds) + dim] += state[STEPS + dim]
        state[POSITION] += 1
    state[PENDING] = 0
    return True


@jit
def read(
    rules: Rules, arms: Arms, cursors: Integers, ids: Integers, id_offsets: Integers, cells: Integers, offsets: Integers
) -> int:
    """Take each chunk's ids. Returns the place in `ids` of the first that does not fit, or -1."""
    for chunk in range(len(cursors)):
        cursor, own = cursors[chunk], cells[offsets[chunk] : offsets[chunk + 1]]
        for place in range(id_offsets[chunk], id_offsets[chunk + 1]):
            if not take(rules, arms, cursor, ids[place], own):
                return place
    return -1


@jit
def trace(rules: Rules, arms: Arms, cursor: Integers, ids: Integers, frames: int) -> Integers:
    """The cursor before each of a chunk's ids."""
    cursors, cells = np.empty((len(ids), *cursor.shape), np.int64), np.empty((frames, arms.columns.max() + 1), np.int64)
    for place, token in enumerate(ids):
        cursors[place] = cursor
        take(rules, arms, cursor, token, cells)
    return cursors


@jit
def fewest_tokens(arms: Arms, cursor: Integers, frames: int) -> int:
    """That finish the chunk, between escapes. Holds are the longest tokens, and always fit."""
    count = 0
    for arm in range(len(cursor)):
        count += -((cursor[arm, POSITION] - frames * arms.dims[arm]) // arms.spans[arm])
    return count


@jit
def mask(rules: Rules, arms: Arms, cursors: Integers, frames: int, budgets: Integers) -> np.ndarray:
    """The ids that fit, and after which each chunk can still finish within its budget. If finished: id 0."""
    offsets = rules.offsets
    allowed = np.zeros((len(cursors), len(offsets) - 1), np.bool_)
    for row, cursor in enumerate(cursors):
        arm = next_arm(arms, cursor[:, POSITION], frames)
        if arm < 0:
            allowed[row, 0] = True
            continue
        state, dims, bounds, first = cursor[arm], arms.dims[arm], rules.bounds[arm], arms.firsts[arm]
        dim, left, span = state[POSITION] % dims, frames * dims - state[POSITION], arms.spans[arm]
        # The tokens that this arm may take after the next one. No more than `left` can matter.
        spare = min(left + 1, budgets[row] - 1 - fewest_tokens(arms, cursor, frames) - (-left // span))
        for kind in range(ESCAPE_TOKENS):
            if left - 1 <= (spare - (kind < DIGITS)) * span:
                allowed[row, first + kind] = _escape_fits(kind, bounds, state, dim)
        if not state[PENDING] and spare >= 0:
            first, stop = first + ESCAPE_TOKENS, arms.stops[arm]
            for token in range(first, stop):
                allowed[row, token] = left - (offsets[token + 1] - offsets[token]) <= spare * span
            _sift(rules, arm, state, dims, left, first, allowed[row, first:stop])
    return allowed
