"""Length bucketing, which groups examples of similar length to save padding. A bucket is a range of sorted examples."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require, require_integer

Buckets = Literal["auto", "exact"] | Sequence[int] | None

_SPREAD = 1 / 16  # Lengths in an automatic bucket differ by this share, so about 3% is padding.
_FEWEST_BATCHES = 2  # With one batch a bucket, the same examples would meet in every epoch.


def bucket_edges(lengths: NDArray[Any], buckets: Buckets, capacity: Callable[[int], int]) -> NDArray[np.int64]:
    """Offsets into the sorted `lengths`, from 0 to their number. No bucket is empty.

    `capacity` gives the examples in a batch whose longest has the given length.
    """
    edges: Any
    if buckets is None:
        edges = []
    elif not isinstance(buckets, str):
        for boundary in buckets:
            require_integer("A bucket boundary", boundary)
        require((np.diff(buckets) > 0).all(), f"Bucket boundaries must increase, and {buckets} do not.")
        edges = np.searchsorted(lengths, buckets, side="right")
    elif buckets == "exact":
        edges = np.flatnonzero(lengths[1:] != lengths[:-1]) + 1
    elif buckets == "auto":
        edges = _automatic(lengths, capacity)
    else:
        raise InputError(f"buckets must be 'auto', 'exact', a list of boundaries or None, not {buckets!r}.")
    return np.unique([0, *edges, len(lengths)]).astype(np.int64)


def _automatic(lengths: NDArray[Any], capacity: Callable[[int], int]) -> list[int]:
    """Cut buckets of whole batches from the longest example down, so that an epoch has at most one short batch."""
    edges: list[int] = []
    stop = len(lengths)
    while True:
        longest = int(lengths[stop - 1])
        size = capacity(longest)
        shortest = lengths.dtype.type(longest - int(longest * _SPREAD))
        similar = stop - int(np.searchsorted(lengths, shortest))
        stop -= size * max(_FEWEST_BATCHES, similar // size)
        # What is left joins this bucket rather than be the one short batch, the same in every epoch.
        if stop < capacity(int(lengths[max(0, stop - 1)])):
            return edges
        edges.append(stop)
