"""The step limits that bound sampled motion where the caller gives no `max_step`."""

import numpy as np

from tokenloom.actions.fit.cache import Block, ProfileFile
from tokenloom.actions.kernels.motion import MAX_STEP, Integers
from tokenloom.actions.report import StepLimits
from tokenloom.actions.vocabulary import Profile

_HEADROOM = 2  # A limit is this many times the largest usual step.
_ROUNDING = 2  # Grid units that are added to it, as an encoded step differs from the true one.
_RADII = 4  # Without the data, a limit is this many times the vocabulary's radius.
_UNKNOWN = 128  # A little more than a column's whole range, at the default tolerance.


def fit_step_limits(profile: Profile, file: ProfileFile) -> StepLimits:
    """The limits from the data. A dimension that no arm used gets the largest of the others."""
    usual = np.full(profile.dims, -1)
    for block in file.read():
        slots = list(block.geometry.arms[0].slots)
        usual[slots] = np.maximum(usual[slots], _largest_usual_steps(block))
    usual[usual < 0] = usual.max()
    return StepLimits(profile.name, tuple(np.minimum(_HEADROOM * usual + _ROUNDING, MAX_STEP).tolist()))


def estimate_step_limits(profile: Profile) -> StepLimits:
    """The limits from the vocabulary alone. Its radius covers nearly every cell, unless the budget cut it short."""
    limit = _RADII * profile.radius
    if profile.radius >= profile.affordable_radius:
        limit = max(limit, _UNKNOWN)
    return StepLimits(profile.name, (limit,) * profile.dims)


def _largest_usual_steps(block: Block) -> Integers:
    """For each cell, in grid units: the largest step that is common among the frames, or among the episodes.

    A spike is two steps, out and back, in one episode, so it is neither. A gripper that snaps shut once in every
    episode is rare among the frames, but common among the episodes.
    """
    geometry = block.geometry
    sizes = np.abs(geometry.steps(geometry.deltas(block.path, block.offsets, block.starts)))
    peaks = np.maximum.reduceat(sizes, block.offsets[:-1])
    return np.maximum(_largest_without(sizes, 2 + len(sizes) // 1000), _largest_without(peaks, 1 + len(peaks) // 10))


def _largest_without(sizes: Integers, outliers: int) -> Integers:
    """The largest of each column once that many are left out, or 0 if none is left."""
    place = len(sizes) - 1 - outliers
    return np.partition(sizes, place, axis=0)[place] if place >= 0 else np.zeros_like(sizes[0])
