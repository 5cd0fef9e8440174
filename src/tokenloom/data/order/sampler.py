"""The plan of the training loop as a `batch_sampler`, for a loop of your own. It needs no PyTorch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.core.errors import require, require_integer
from tokenloom.data.order.buckets import Buckets
from tokenloom.data.order.plan import Indices, Plan, Remainder

_VERSION = 1


class Repeat(int):
    """An index that only fills a batch: its example is counted elsewhere, so give it no weight."""


class BucketBatchSampler:
    """Yields this rank's indices of each global batch of an epoch. No list is ever empty.

    A global batch holds examples of similar length: at most `batch_size` of them, and at most
    `max_tokens` tokens once padded. The batches depend on `seed` and the epoch, never on
    `world_size`, and every rank and every epoch has the same number of them.

    `buckets` is "auto", "exact" (one length a batch), a list of upper boundaries, or None.
    `remainder` says what becomes of a bucket's short batch: "keep", "drop", or "pad" with `Repeat`s.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        max_tokens: int | None = None,
        buckets: Buckets = "auto",
        remainder: Remainder = "keep",
        shuffle: bool = True,
    ) -> None:
        require_integer("world_size", world_size)
        require_integer("rank", rank, 0)
        require(rank < world_size, f"rank must be below world_size ({world_size}), not {rank}.")
        self.rank, self.world_size = rank, world_size
        lengths = np.asarray(lengths)
        self._plan = Plan(
            lengths, batch_size, max_tokens=max_tokens, buckets=buckets, remainder=remainder, shuffle=shuffle, seed=seed
        )
        self._epoch = 0
        self._start = 0  # Where the next iteration begins.
        self._began = self._reached = 0  # Where the latest one began, and how far it has come.

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def dropped(self) -> int:
        """Examples left out of each epoch. Which ones changes from epoch to epoch."""
        return self._plan.dropped

    @property
    def repeats(self) -> int:
        """`Repeat`s in each epoch, on all ranks together: padding, and stand-ins for empty shares."""
        return self._plan.padded + sum(n * max(0, self.world_size - size) for size, n in self._plan.sizes())

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return len(self._plan)

    def __iter__(self) -> Iterator[list[int]]:
        first = self._epoch * len(self)
        self._began, self._start = self._start, 0
        for batch in range(self._began, len(self)):
            self._reached = batch + 1
            yield self._share(*self._plan.batch_and_repeats(first + batch))

    def set_epoch(self, epoch: int, batch: int | None = None) -> None:
        """Choose the epoch, and the batch at which the next iteration starts.

        Naming the epoch of a state that was just loaded keeps its batch, so a loop may call this always.
        """
        require_integer("epoch", epoch, 0)
        if batch is None:
            batch = self._start if epoch == self._epoch else 0
        require_integer("batch", batch, 0)
        require(batch < len(self), f"batch must be below {len(self)}, the batches in an epoch, not {batch}.")
        self._epoch = int(epoch)
        self._start = self._began = self._reached = int(batch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position after the last batch that was yielded, as JSON values. It suits any rank and world size.

        A `DataLoader` with workers draws batches ahead of your loop. Then pass `consumed`, the
        number that the loop has taken from the current iteration.
        """
        batch = self._reached if consumed is None else self._began + consumed
        require(self._began <= batch <= self._reached, f"This iteration has not yielded {consumed} batches.")
        return {"version": _VERSION, "plan": self._plan.fingerprint, "position": self._epoch * len(self) + int(batch)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require(state.get("version") == _VERSION, "This is not a sampler state that this tokenloom can read.")
        require(state["plan"] == self._plan.fingerprint, "This state is of other lengths, batch settings or seed.")
        self.set_epoch(*divmod(state["position"], len(self)))

    def _share(self, indices: Indices, repeats: Indices) -> list[int]:
        batch = [*indices.tolist(), *map(Repeat, repeats)]
        each, extra = divmod(len(batch), self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return batch[start : start + each + (self.rank < extra)] or [Repeat(batch[self.rank % len(batch)])]


def expand_records(keys: Iterable[Iterable[int]]) -> tuple[Indices, Indices]:
    """One sample for each key of each record, as (each sample's record, each sample's key).

    Give the keys to `BucketBatchSampler` with `buckets="exact"`, and look its indices up in both.
    """
    pairs = np.array([(record, key) for record, own in enumerate(keys) for key in own]).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]
