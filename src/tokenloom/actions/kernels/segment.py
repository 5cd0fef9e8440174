"""Kernels for tokenization: the segmentation of a string of cells into the fewest tokens.

An arm's *string* is its cells in time order, frame after frame. A token stands for a run of cells, starting at
whichever dimension comes next: tying tokens to dimensions took 15% more of them on arm data. The last token may
run past the end of the string.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.kernels.motion import Integers, jit

# A cell without a token of its own is written as an *escape*, like a text tokenizer's byte fallback: its magnitude
# in hexadecimal digits, then its sign. These are the first ids of each profile.
DIGITS, PLUS, MINUS, ESCAPE_TOKENS = 16, 16, 17, 18
MAX_DIGITS = 9
MAX_VALUE = 2**14  # The largest cell that a token can hold.
_END = 3  # The column of `Trie.nodes` with the token that ends at a node.


class Trie(NamedTuple):
    """A prefix tree of the tokens of one or more profiles. Node i is the root of profile i."""

    slots: Integers  # (size, 2): a hash table with open addressing, from a node and a value to the child node.
    # (nodes, 4): the child for the values -1, 0 and 1, which are most values, then the token that ends at the node.
    nodes: NDArray[np.int32]
    passes: Integers  # (nodes,): a token that ends at the node or passes through it.


@jit
def _find(slots: Integers, node: int, value: int) -> int:
    """The hash table's slot that holds this edge, or the empty one where it belongs (linear probing)."""
    key, mask = node * (4 * MAX_VALUE) + value + 2 * MAX_VALUE, len(slots) - 1
    slot = (key * 0x2545F4914F6CDD1D >> 32) & mask
    while slots[slot, 0] != key and slots[slot, 1] >= 0:
        slot = (slot + 1) & mask
    return slot


@jit
def build_trie(roots: Integers, offsets: Integers, values: Integers) -> Trie:
    """Token i is the cells values[offsets[i] : offsets[i + 1]], below the node roots[i]. It may be empty."""
    nodes, size = roots.max() + 1, 2
    while size < 2 * len(values):
        size *= 2
    slots = np.full((size, 2), -1)
    table, passes = np.full((nodes + len(values), 4), -1, np.int32), np.full(nodes + len(values), -1)
    for token, node in enumerate(roots):
        for value in values[offsets[token] : offsets[token + 1]]:
            slot = _find(slots, node, value)
            if slots[slot, 1] < 0:
                slots[slot, 0], slots[slot, 1] = node * (4 * MAX_VALUE) + value + 2 * MAX_VALUE, nodes
                passes[nodes] = token
                if abs(value) <= 1:
                    table[node, value + 1] = nodes
                nodes += 1
            node = slots[slot, 1]
        if offsets[token + 1] > offsets[token]:
            table[node, _END] = passes[node] = token
    return Trie(slots, table[:nodes], passes[:nodes])


@jit
def segment(trie: Trie, root: int, string: Integers, exact: bool, tokens: Integers, stops: Integers) -> int:
    """Fill `tokens`, and `stops` with the position after each, and return their number. An escape is the token -1.

    This is a breadth-first search over positions, so the first path to reach the end has the fewest tokens.
    With `exact`, the last token ends where the string does.
    """
    slots, nodes, passes, size = trie.slots, trie.nodes, trie.passes, len(string)
    came_from, by, queue = np.full(size + 1, -1), np.empty(size + 1, np.int64), np.zeros(size + 1, np.int64)
    head, tail = 0, 1
    while came_from[size] < 0:
        start, first = queue[head], tail
        node, head = root, head + 1
        for stop in range(start + 1, size + 1):
            value = string[stop - 1]
            if abs(value) <= 1:
                node = nodes[np.uint64(node), np.uint64(value + 1)]  # Unsigned: no check for a negative index.
            else:
                node = slots[_find(slots, node, value), 1] if abs(value) <= MAX_VALUE else -1
            if came_from[stop] < 0:
                token = -1 if node < 0 else nodes[node, _END] if exact or stop < size else passes[node]
                if token >= 0 or (node < 0 and stop == start + 1):
                    came_from[stop], by[stop], queue[tail] = start, token, stop
                    tail += 1
            if node < 0:
                break
        for i in range((tail - first) // 2):  # Among equals, longer tokens come first, and so win.
            queue[first + i], queue[tail - 1 - i] = queue[tail - 1 - i], queue[first + i]
    # Walk back from the end twice: to count the tokens, and to write them in order.
    count, stop = 0, size
    while stop:
        count, stop = count + 1, came_from[stop]
    stop = size
    for i in range(count - 1, -1, -1):
        tokens[i], stops[i], stop = by[stop], stop, came_from[stop]
    return count


@jit
def segment_rows(trie: Trie, strings: Integers, lengths: Integers) -> tuple[Integers, Integers]:
    """Tokenize each row of one profile's strings. Returns one array with -1 after each row, and its offsets."""
    tokens, offsets = np.empty(lengths.sum() + len(lengths), np.int64), np.zeros(len(lengths) + 1, np.int64)
    stops = np.empty(strings.shape[1], np.int64)
    for row, length in enumerate(lengths):
        string = strings[row, :length].astype(np.int64)
        end = offsets[row] + segment(trie, 0, string, False, tokens[offsets[row] :], stops)
        tokens[end], offsets[row + 1] = -1, end + 1
    return tokens[: offsets[-1]], offsets


class Arms(NamedTuple):
    """The routing of a space's cells to the profiles. Each array has a row for each arm."""

    dims: Integers
    roots: Integers  # The index of the profile, which is also its root in the trie.
    firsts: Integers  # The profile's first id.
    stops: Integers  # The id after the last one that the profile uses.
    spans: Integers  # The number of cells in the profile's longest token.
    columns: Integers  # (arms, dims): the cell column of each dimension, or -1 if the arm does not use it.


@jit
def next_arm(arms: Arms, positions: Integers, frames: int) -> int:
    """The arm whose token comes next: the first of those that are furthest behind, or -1 if all are finished."""
    chosen, earliest = -1, frames
    for arm in range(len(arms.dims)):
        if positions[arm] // arms.dims[arm] < earliest:
            chosen, earliest = arm, positions[arm] // arms.dims[arm]
    return chosen


@jit
def encode(trie: Trie, arms: Arms, cells: Integers, offsets: Integers, exact: np.ndarray) -> tuple[Integers, Integers]:
    """The token ids of each chunk of cells, with the arms interleaved in time, as one array and its offsets."""
    count, longest = len(arms.dims), np.diff(offsets).max() * arms.dims.max()
    strings, tokens, stops = np.empty((3, count, longest), np.int64)
    ids, id_offsets, used = np.empty(64, np.int64), np.zeros(len(offsets), np.int64), 0
    for chunk in range(len(offsets) - 1):
        frames = offsets[chunk + 1] - offsets[chunk]
        for arm, dims in enumerate(arms.dims):
            for dim in range(dims):
                column = arms.columns[arm, dim]
                for t in range(frames):
                    strings[arm, t * dims + dim] = cells[offsets[chunk] + t, column] if column >= 0 else 0
            segment(trie, arms.roots[arm], strings[arm, : frames * dims], exact[chunk], tokens[arm], stops[arm])
        positions, taken = np.zeros(count, np.int64), np.zeros(count, np.int64)
        arm = next_arm(arms, positions, frames)
        while arm >= 0:
            if used + MAX_DIGITS + 1 > len(ids):
                ids = np.concatenate((ids, ids))
            token, value = tokens[arm, taken[arm]], strings[arm, positions[arm]]
            if token < 0:  # An escape, without leading zeros.
                for shift in range(4 * MAX_DIGITS - 4, -4, -4):
                    if abs(value) >> shift:
                        ids[used], used = arms.firsts[arm] + (abs(value) >> shift) % DIGITS, used + 1
                token = arms.firsts[arm] + (PLUS if value > 0 else MINUS)
            ids[used], used = token, used + 1
            positions[arm] = stops[arm, taken[arm]]
            taken[arm] += 1
            arm = next_arm(arms, positions, frames)
        id_offsets[chunk + 1] = used
    return ids[:used], id_offsets
