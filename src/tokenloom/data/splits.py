"""The train/validation split. It depends on the data alone, never on the seed.

Each kind of data has its own way of drawing the held-out part, and must keep it: a stored run can write its token
store again, and must then get the same split.
"""

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.seeds import permute

Mask = NDArray[np.bool_]


def validation_share(asked: float | None, total: float = 1, most: float = np.inf) -> float:
    """The share that was asked for. By default it is a tenth, but no more than `most` out of `total`."""
    return min(0.1, most / total) if asked is None else asked


def held_out_records(count: int, share: float) -> Mask:
    """A random share of `count` chats or preference pairs. At least one is left to train on."""
    return permute(np.arange(count), count, seed=0) < min(count - 1, round(share * count))


def held_out_episodes(count: int, share: float) -> Mask:
    """A random share of `count` episodes: at least one, unless there is only one or the share is 0."""
    held = min(count - 1, max(1, round(count * share))) if share > 0 else 0
    return np.isin(np.arange(count), permute(np.arange(count), count, seed=0)[:held])


def held_out_documents(sizes: NDArray[np.int64], share: float) -> Mask | None:
    """The first documents that add up to about `share` of the bytes, or None if none come within a factor of two."""
    held, target = np.zeros(len(sizes), bool), share * int(sizes.sum())
    if share == 0:
        return held
    small = sizes <= 2 * target
    small[-1] &= not small.all()  # At least one document is left to train on.
    totals = sizes[small]
    totals.cumsum(out=totals)  # A corpus may have a billion documents.
    nearest = [n for n in np.searchsorted(totals, target) - np.array([1, 0]) if 0 <= n < len(totals)]
    if not nearest or totals[last := min(nearest, key=lambda n: abs(totals[n] - target))] < target / 2:
        return None
    taken = np.zeros(len(totals), bool)
    taken[: last + 1] = True
    held[small] = taken
    return held
