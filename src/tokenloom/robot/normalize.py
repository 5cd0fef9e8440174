"""Normalization of a policy's continuous inputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.actions.kernels.motion import Floats

CLIP = 4.0  # Normalized inputs are clipped to ±CLIP, however far a state lies outside the training data.
_MAX_CLIP = 16.0  # Fine-tuning may move that out to here.


@dataclass(frozen=True)
class Normalizer:
    """Quantile normalization: the middle 99% of each column is mapped to [-1, 1], and a constant column to 0."""

    centers: tuple[float, ...]
    gains: tuple[float, ...]
    clips: tuple[float, ...] | None = None
    """Where each column is clipped, if fine-tuning has widened any."""

    @classmethod
    def fit(cls, rows: Floats) -> "Normalizer":
        low, high = np.quantile(rows, [0.005, 0.995], axis=0, method="nearest")
        rare = low == high  # A column that rarely moves, such as a gripper that closes once, uses its full range.
        low = np.where(rare, rows.min(axis=0), low)
        high = np.where(rare, rows.max(axis=0), high)
        # The lower bound keeps rounding noise around a large constant from being magnified.
        half = np.maximum((high - low) / 2, 1e-3 * np.maximum(high, -low))
        gains = np.divide(1, half, out=np.zeros_like(half), where=high - low > 1e-9)
        return cls(tuple(((low + high) / 2).tolist()), tuple(gains.tolist()))

    def __call__(self, rows: Floats) -> Floats:
        clip = CLIP if self.clips is None else np.array(self.clips)
        return np.minimum(np.maximum((rows - self.centers) * self.gains, -clip), clip)

    def extent(self) -> tuple[Floats, Floats]:
        """The middle of the values that are mapped to [-1, 1], and half of their range."""
        gains = np.array(self.gains)
        return np.array(self.centers), np.divide(1, gains, out=np.zeros_like(gains), where=gains > 0)

    def widened(self, new: "Normalizer", afresh: ArrayLike = False) -> "Normalizer":
        """A normalizer that also covers the rows which `new` was fitted to, and gives the old rows what this one does.

        A column keeps its gain and is clipped further out. Only one that was as good as constant, or is marked
        `afresh`, gets a new gain. Its old values then all become nearly 0, which loses nothing but their noise.
        """
        centers, halves = new.extent()
        reach = np.abs(centers - self.centers) + halves
        gains = np.array(self.gains)
        rescaled = (reach > 1e-9) & ((gains == 0) | (reach * gains > _MAX_CLIP) | np.asarray(afresh))
        gains = np.divide(1, reach, out=gains, where=rescaled)
        clips = np.maximum(self.clips or CLIP, reach * gains)
        return Normalizer(self.centers, tuple(gains.tolist()), tuple(clips.tolist()) if (clips > CLIP).any() else None)
