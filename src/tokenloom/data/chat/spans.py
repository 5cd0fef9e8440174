"""Where the scored tokens of each sequence lie. A store keeps this in its index, so a launch reads no loss mask."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import DamagedError
from tokenloom.data.blocks import INDEX, Checked, mapped
from tokenloom.data.store import Split, Store, split_name


def spans_name(source: int, split: Split) -> str:
    return f"{INDEX}/{split_name(source, split, 'spans')}"


def loss_mask(store: Store, source: int, split: Split) -> Checked:
    return store.array(source, split, "scored", "?")


def find_scored(mask: NDArray[np.bool_], boundaries: NDArray[np.int64]) -> NDArray[Any]:
    """For each sequence, the offsets of its first and last scored tokens, or 0 and 0. Then 1 if it is plain text."""
    rows = np.zeros((len(boundaries) - 1, 3), "<u4")
    for row, start, stop in zip(rows, boundaries[:-1].tolist(), boundaries[1:].tolist(), strict=True):
        if len(scored := np.flatnonzero(mask[start + 1 : stop])):
            row[:] = scored[0] + 1, scored[-1] + 1, mask[start]
    return rows


@lru_cache(maxsize=2)  # A launch cuts both splits to several contexts.
def scored_spans(store: Store, split: Split) -> NDArray[np.int64]:
    """For each sequence: its source, its start, the end of its last scored token, and the rest of `find_scored`."""
    tables = []
    for source in range(len(store.sources)):
        own, number = store.place(source)
        ends = store.boundaries(source, split)
        if (name := spans_name(number, split)) in own.files:
            rows = mapped(own.folder / name, "<u4", 3)
        else:  # An older store has no index.
            rows = find_scored(loss_mask(store, source, split)[:], ends)
        first, last, is_text = rows.T
        if len(rows) != len(ends) - 1 or ((first > last) | (last >= np.diff(ends).clip(1))).any():
            raise DamagedError(f"{own.folder} is damaged: its index disagrees with its boundaries.")
        tables.append(np.column_stack([np.full(len(rows), source), ends[:-1], ends[:-1] + last + 1, first, is_text]))
    return np.concatenate(tables)
