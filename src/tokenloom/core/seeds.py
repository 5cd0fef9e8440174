"""Randomness as a pure function of its coordinates, so that there is no random state to save.

Nothing here uses numpy's generators, whose streams may change between releases: a stored run
must see the same batches under every later version of its libraries.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROUNDS = 8


def derive_seed(*coordinates: int | str) -> int:
    """A 63-bit seed. Coordinates are hashed, not added, so (1, 0) and (0, 1) are unrelated."""
    digest = hashlib.sha256("/".join(map(str, coordinates)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def permute(positions: ArrayLike, size: int, seed: int) -> NDArray[np.int64]:
    """The entries at `positions` of a random permutation of range(size), without building it.

    A Feistel network permutes the next power of four. A value that lands past `size` goes
    through it again until it is in range, which keeps the map one to one.
    """
    half = max(2, ((int(size) - 1).bit_length() + 1) // 2)
    keys = _scramble(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(seed))
    values = _feistel(np.asarray(positions, dtype=np.uint64), half, keys)
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], half, keys)
    return values.astype(np.int64)


def _feistel(values: NDArray[Any], half: int, keys: NDArray[Any]) -> NDArray[Any]:
    mask = (1 << half) - 1
    left, right = values >> half, values & mask
    for key in keys:
        left, right = right, left ^ (_scramble(right + key) & mask)
    return (left << half) | right


def _scramble(x: NDArray[Any]) -> NDArray[Any]:
    """The SplitMix64 finalizer: every input bit reaches every output bit."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
