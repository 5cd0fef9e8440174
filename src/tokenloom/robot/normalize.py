"""Normalization of a policy's continuous inputs, and the statistics of the training data that are stored with it."""

from dataclasses import dataclass

import numpy as np

from tokenloom.actions.kernels.motion import Floats

CLIP = 4.0  # Normalized inputs are clipped to ±CLIP, however far a state lies outside the training data.


@dataclass(frozen=True)
class Normalizer:
    """Quantile normalization: the middle 99% of each column is mapped to [-1, 1], and a constant column to 0."""

    centers: tuple[float, ...]
    gains: tuple[float, ...]

    @classmethod
    def fit(cls, rows: Floats) -> "Normalizer":
        low, high = np.quantile(rows, [0.005, 0.995], axis=0, method="nearest")
        rare = low == high  # A column that rarely moves, such as a gripper that closes once, uses its full range.
        low, high = np.where(rare, rows.min(axis=0), low), np.where(rare, rows.max(axis=0), high)
        # The lower bound keeps rounding noise around a large constant from being magnified.
        half = np.maximum((high - low) / 2, 1e-3 * np.maximum(high, -low))
        gains = np.divide(1, half, out=np.zeros_like(half), where=high - low > 1e-9)
        return cls(tuple(((low + high) / 2).tolist()), tuple(gains.tolist()))

    def __call__(self, rows: Floats) -> Floats:
        return np.minimum(np.maximum((rows - self.centers) * self.gains, -CLIP), CLIP)


@dataclass(frozen=True)
class Statistics:
    """The statistics of one robot's training episodes."""

    readings: Normalizer
    """Normalizes the state, as `state_readings` gives it."""
    changes: Normalizer
    """Normalizes the change of the normalized state since the frame before."""
    points: Normalizer
    """Normalizes the point that an action chunk has reached."""
    max_step: tuple[float, ...]
    """For each action column, the largest step that constrained decoding allows, in physical units."""
    max_tokens: int
    """The most tokens that a training chunk has, and so the budget of a sampled one."""
