"""The order of the data: the global batch of any step, as a pure function of the seed and the step.

A plan has no position and keeps no shuffled copy of anything, so seeking costs nothing.
"""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenloom.core.errors import require, require_integer
from tokenloom.core.seeds import derive_seed, permute
from tokenloom.data.order.buckets import Buckets, bucket_edges

Indices = NDArray[np.int64]
Remainder = Literal["keep", "drop", "pad"]
Phase = tuple[int, Sequence[float]]
"""The step at which a phase of a mixture begins, counted from 0, and the weight of each source in it."""


class Plan:
    """Global batches of similar length, shuffled within and across them anew in each epoch.

    `lengths` holds the length of each example, or is their number if all are alike. A batch holds
    at most `batch_size` examples, and at most `max_tokens` tokens once padded. `len` is the number
    of batches in an epoch.
    """

    examples: int
    _edges: Indices

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int | None,
        *,
        max_tokens: int | None = None,
        buckets: Buckets = "auto",
        remainder: Remainder = "keep",
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        require(batch_size is not None or max_tokens is not None, "Give batch_size or max_tokens.")
        for name, value in (("batch_size", batch_size), ("max_tokens", max_tokens)):
            if value is not None:
                require_integer(name, value)
        require_integer("seed", seed, 0)
        require(remainder in ("keep", "drop", "pad"), f"remainder is keep, drop or pad, not {remainder!r}.")
        self.remainder, self.shuffle, self.seed = remainder, shuffle, seed

        def capacity(longest: int) -> int:
            return min(batch_size or self.examples, max_tokens // max(1, longest)) if max_tokens else batch_size or 1

        self._order: Indices | None = None
        if isinstance(lengths, int):
            require(lengths > 0, "There are no examples to make batches of.")
            require(max_tokens is None, "A token budget needs the length of each example.")
            self.examples = lengths
            self._edges = np.array([0, lengths])
            longest = [1]
        else:
            ordered = _checked(lengths, max_tokens)
            self.examples = len(ordered)
            if buckets is not None:
                self._order = np.argsort(ordered, kind="stable")
                ordered = ordered[self._order]
            self._edges = bucket_edges(ordered, buckets, capacity)
            longest = np.maximum.reduceat(ordered, self._edges[:-1]).tolist()
        self._sizes = np.array([capacity(length) for length in longest])
        whole, left = np.divmod(np.diff(self._edges), self._sizes)
        self._first_batch = np.cumsum([0, *(whole if remainder == "drop" else whole + (left > 0))])
        self.dropped = int(left.sum()) if remainder == "drop" else 0
        self.padded = int((-left % self._sizes).sum()) if remainder == "pad" else 0
        require(len(self), f"Dropping remainders leaves no batch of these {self.examples} examples. Keep them.")

    def __len__(self) -> int:
        return int(self._first_batch[-1])

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two plans only if all their batches are."""
        digest = hashlib.sha256(f"{self.remainder} {self.shuffle} {self.seed}".encode())
        for array in (self._edges, self._sizes, () if self._order is None else self._order):
            digest.update(np.ascontiguousarray(array, dtype="<i8").data)
        return digest.hexdigest()

    def sizes(self) -> list[tuple[int, int]]:
        """The sizes of an epoch's batches, padded repeats included, as pairs of a size and a count."""
        whole, left = np.divmod(np.diff(self._edges), self._sizes)
        last = {"keep": left, "pad": self._sizes * (left > 0), "drop": 0 * left}[self.remainder]
        return [*zip(self._sizes.tolist(), whole.tolist(), strict=True), *((size, 1) for size in last.tolist() if size)]

    def batch(self, step: int) -> Indices:
        """The examples of a step, counted from 0 across all epochs, without padded repeats."""
        return self.batch_and_repeats(step)[0]

    def batch_and_repeats(self, step: int) -> tuple[Indices, Indices]:
        epoch, number = divmod(step, len(self))
        if len(self._sizes) > 1:  # Within one bucket, the batches are in random order already.
            number = int(self._shuffled(np.array([number]), len(self), epoch, "batches")[0])
        bucket = int(np.searchsorted(self._first_batch, number, side="right")) - 1
        size = int(self._sizes[bucket])
        count = int(self._edges[bucket + 1] - self._edges[bucket])
        start = (number - int(self._first_batch[bucket])) * size
        stop = start + size if self.remainder == "pad" else min(start + size, count)
        indices = self._edges[bucket] + self._shuffled(np.arange(start, stop) % count, count, epoch, bucket)
        indices = indices if self._order is None else self._order[indices]
        return indices[: count - start], indices[count - start :]

    def stream(self, start: int, stop: int) -> Indices:
        """Part of the endless sequence of all examples, one shuffled epoch after another."""
        epochs, places = np.divmod(np.arange(start, stop), self.examples)
        for epoch in np.unique(epochs).tolist():
            places[epochs == epoch] = self._shuffled(places[epochs == epoch], self.examples, epoch, "stream")
        return places

    def _shuffled(self, positions: Indices, size: int, *key: int | str) -> Indices:
        return permute(positions, size, derive_seed(self.seed, *key)) if self.shuffle else positions


class Mixture:
    """A data mixture: several plans sampled by weight, each going through its own epochs at its own pace.

    Examples are numbered source after source. With `batch_size`, each batch has examples of every
    source, and the weights are shares of examples. Without it each batch comes whole from one
    source, which keeps its lengths alike, and the weights are shares of batches.

    The weights change with each phase, and the first of those begins at step 0. A source goes on from where it was.
    """

    def __init__(self, plans: Sequence[Plan], phases: Sequence[Phase], batch_size: int | None) -> None:
        self.plans, self._batch_size = plans, batch_size
        self._phases = [(start, [Fraction(str(weight)) for weight in weights]) for start, weights in phases]
        self._offsets = np.cumsum([0, *(plan.examples for plan in plans[:-1])])

    def batch(self, step: int) -> Indices:
        spans = zip(self._drawn(step), self._drawn(step + 1), strict=True)
        return np.concatenate(
            [
                offset + (plan.stream(start, stop) if self._batch_size else plan.batch(start))
                for plan, offset, (start, stop) in zip(self.plans, self._offsets, spans, strict=True)
                if stop > start
            ]
        )

    def _drawn(self, steps: int) -> list[int]:
        """How many draws each source has had in the first `steps` steps, summed over the phases."""
        edges = [*(min(start, steps) for start, _ in self._phases), steps]
        counts = [
            _apportion((stop - start) * (self._batch_size or 1), weights)
            for (start, stop), (_, weights) in zip(pairwise(edges), self._phases, strict=True)
        ]
        return [sum(own) for own in zip(*counts, strict=True)]


def _apportion(draws: int, weights: Sequence[Fraction]) -> list[int]:
    """How many of the first `draws` fall to each source. No count falls as `draws` grows."""
    counts = []
    for index, weight in enumerate(weights):
        counts.append(int(draws * weight / sum(weights[index:]) + Fraction(1, 2)) if weight else 0)
        draws -= counts[-1]
    return counts


def _checked(lengths: ArrayLike, max_tokens: int | None) -> NDArray[Any]:
    values = np.asarray(lengths)
    require(values.size, "There are no examples to make batches of.")
    require(values.ndim == 1 and values.dtype.kind in "iu", "lengths must be one integer for each example.")
    require(values.min() >= 0, f"Example {values.argmin()} has the negative length {values.min()}.")
    longest = int(values.max())
    require(
        max_tokens is None or longest <= max_tokens,
        f"Example {values.argmax()} has {longest} tokens, more than the budget of {max_tokens} for a batch.",
    )
    return values.astype(np.min_scalar_type(longest))  # numpy sorts 16-bit integers in linear time.
