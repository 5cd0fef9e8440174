"""Pair the frames of a video with the rows of an episode, when their numbers differ."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tokenloom.sources.robot.cameras.footage import Indices

Seconds = NDArray[np.float64]
Pairing = tuple[Indices, str]

_RATE_TOLERANCE = 0.02
_ROUNDING = 0.05  # Stored times are rounded, so a frame may seem late by this share of the time between frames.


def pair_by_time(times: Seconds, period: float, clocks: Iterable[Seconds], fps: float) -> Pairing | None:
    """Give each row the latest frame that is not after it, by the first of the `clocks` that ends with the video.

    A slower video lasts as long as the actions, and a truncated one does not. That tells them apart.
    """
    is_same_rate = math.isclose(period * fps, 1, rel_tol=_RATE_TOLERANCE)
    # At different rates, the two may end almost one of the longer periods apart. At the same rate, no frame may lack.
    longer = max(period, 1 / fps)
    shortest = -period / 2 if is_same_rate else -longer * (1 - _ROUNDING)
    for clock in clocks:
        surplus = (times[-1] + period) - (clock[-1] + 1 / fps)
        if shortest <= surplus <= longer * (1 + _ROUNDING) and (np.diff(clock) >= 0).all():
            indices = np.searchsorted(times, clock + _ROUNDING * period, side="right") - 1
            return indices.clip(0), f"have {_ratio(period * fps)}, and are paired by time"
    return None


def pair_by_stride(count: int, rows: int) -> Pairing | None:
    """Pair a video that holds the frame of every Nth row, starting with the first."""
    for stride in (math.ceil(rows / count), rows // count):
        if stride > 1 and count in (math.ceil(rows / stride), rows // stride):
            return (np.arange(rows) // stride).clip(max=count - 1), f"have {_ratio(stride)}, and are paired by time"
    return None


def _ratio(rows_per_frame: float) -> str:
    """Describe the ratio in two digits, so that episodes with slightly different rates have the same words."""
    if rows_per_frame >= 1.05:
        return f"one video frame for every {float(f'{rows_per_frame:.2g}'):g} actions"
    if rows_per_frame <= 1 / 1.05:
        return f"{float(f'{1 / rows_per_frame:.2g}'):g} video frames for each action"
    return "different numbers of video frames and actions"
