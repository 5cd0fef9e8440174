"""The default action space, for data that comes without one: plain numbers, with tolerances from their ranges."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import ActionSpace
from tokenloom.sources.robot.episodes import Episode

log = logging.getLogger(__name__)

_SHARE = 0.005  # The default tolerance, as a share of a column's range.
_SAMPLE_NUMBERS = 1 << 21


def plain_space(episodes: Iterator[Episode], tolerance: Sequence[float], profile: str | None, flag: str) -> ActionSpace:
    """Treat each column as an independent absolute number, since nothing is known of units or rotations.

    `tolerance` has one number for all columns, or one for each. If it is empty, the tolerances are chosen from the data
    and logged for the user to check. `flag` is how the flags that override them begin, such as "--robot.".
    """
    first = next(episodes)
    width = first.actions.shape[1]
    if tolerance:
        return ActionSpace.vector(width, tolerance=tolerance if len(tolerance) > 1 else tolerance[0], profile=profile)
    sizes = default_tolerances(each.actions for each in itertools.chain([first], episodes))
    names = first.action_names
    listed = ", ".join(f"{names[i]} {size:g}" if names else f"{size:g}" for i, size in enumerate(sizes))
    log.info(
        f"Assuming {width} plain absolute columns, with no rotations and no switches. The tolerance of each is "
        f"{_SHARE:.1%} of its range, in stored units: {listed}. {flag}tolerance or {flag}space changes that."
    )
    return ActionSpace.vector(width, tolerance=sizes, profile=profile)


def default_tolerances(episodes: Iterable[Floats]) -> list[float]:
    """A share of each column's range. That leaves out a thousandth of the frames at either end, such as glitches."""
    sample, low, high = _sample(episodes)
    usual = np.subtract(*np.quantile(sample, [0.999, 0.001], axis=0, method="nearest"))
    # A column that hardly moves must still encode its rare moves, and not spend tokens on float32 rounding.
    ranges = np.maximum.reduce([usual, (high - low) * np.where(usual > 0, 1e-3, 1), np.maximum(high, -low) * 1e-3])
    return [float(f"{_SHARE * (size or 1):.2g}") for size in ranges]


def _sample(episodes: Iterable[Floats]) -> tuple[Floats, Floats, Floats]:
    """Evenly spaced frames, thinned whenever they get too many, and each column's extremes."""
    kept: list[Floats] = []
    stride = 1
    seen = 0
    size = 0
    low = np.array(np.inf)
    high = np.array(-np.inf)
    for actions in episodes:
        low = np.minimum(low, actions.min(axis=0))
        high = np.maximum(high, actions.max(axis=0))
        kept.append(actions[-seen % stride :: stride].copy())
        seen, size = seen + len(actions), size + kept[-1].size
        if size > _SAMPLE_NUMBERS:
            kept, stride = [np.concatenate(kept)[::2].copy()], 2 * stride
            size = kept[0].size
    return np.concatenate(kept), low, high
