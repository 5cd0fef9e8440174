"""Making one chunk of several samples.

Consensus decoding averages those that agree. A low temperature picks each token's mode, which is often to hold still,
and a high one is noisy. The mean of several samples has neither fault, and is finer than the codec's grid. But the mean
of two ways around an obstacle leads into it. So only half of the samples count: the medoid, as in minimum Bayes risk
decoding, and those nearest to it.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tokenloom.actions.geometry.paths import Geometry
from tokenloom.actions.kernels.motion import Floats
from tokenloom.core.arithmetic import ceil_div
from tokenloom.inference.policy.action_sampler import LazyChunk


class Chunk(Protocol):
    """An action chunk, whose frames may be worked out only when they are asked for."""

    @property
    def horizon(self) -> int: ...

    @property
    def eager(self) -> int:
        """How many frames are decoded before the first action, whether they are asked for or not."""

    def frames(self, count: int) -> list[Floats]:
        """The first `count` actions."""


class ConsensusChunk:
    """A `Chunk`. The samples are compared on their first `compared` frames."""

    def __init__(self, geometry: Geometry, samples: Sequence[LazyChunk], compared: int) -> None:
        self._geometry, self._samples, self.horizon = geometry, samples, samples[0].horizon
        self.eager = compared
        _, vectors = self._paths(compared)
        cells = (vectors / geometry.grid).reshape(len(samples), -1)
        distances = np.linalg.norm(cells[:, None] - cells, axis=-1)
        nearest = np.argsort(distances[distances.sum(axis=1).argmin()], kind="stable")
        self._samples = [samples[index] for index in nearest[: ceil_div(len(samples), 2)]]

    def frames(self, count: int) -> list[Floats]:
        """The first `count` actions. Levels, such as a gripper's, are the medoid's."""
        geometry = self._geometry
        first, vectors = self._paths(count)
        mean = geometry.moved(first, vectors.mean(axis=0))
        return list(geometry.actions(mean, np.array([0, count]), geometry.origin[None]))

    def _paths(self, count: int) -> tuple[Floats, Floats]:
        """The first sample's path (count, P), and the vectors (samples, count, cells) from there to each sample's."""
        geometry, samples = self._geometry, len(self._samples)
        rows = np.concatenate([sample.frames(count) for sample in self._samples])
        paths = geometry.path(rows, count * np.arange(samples + 1), geometry.origin[None].repeat(samples, axis=0))
        vectors = geometry.between(np.tile(paths[:count], (samples, 1)), paths)
        return paths[:count], vectors.reshape(samples, count, -1)


def furthest(geometry: Geometry, samples: Sequence[LazyChunk], start: Floats, frames: int) -> LazyChunk:
    """The sample whose first `frames` lead furthest from the point `start` (1, P), in grid units."""
    rows = np.concatenate([sample.frames(frames) for sample in samples])
    paths = geometry.path(rows, frames * np.arange(len(samples) + 1), start.repeat(len(samples), axis=0))
    moves = geometry.between(start, paths[frames - 1 :: frames].copy()) / geometry.grid
    return samples[int(np.square(moves).sum(axis=1).argmax())]
