"""The default action space, for data that comes without one: plain numbers, with tolerances from their ranges."""

from collections.abc import Iterable, Sequence

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import ActionSpace, per_column

SHARE = 0.005  # The default tolerance, as a share of a column's range.
_SAMPLE_NUMBERS = 1 << 21


def plain_space(episodes: Iterable[Floats], profile: str | None = None) -> ActionSpace:
    """Treat each column as an independent absolute number, since nothing is known of units or rotations.

    A range leaves out a thousandth of the frames at either end, so that a glitch cannot coarsen the tolerance.
    """
    sample, low, high = _sample(episodes)
    usual = np.subtract(*np.quantile(sample, [0.999, 0.001], axis=0, method="nearest"))
    # A column that hardly moves must still encode its rare moves, and not spend tokens on float32 rounding.
    ranges = np.maximum.reduce([usual, (high - low) * np.where(usual > 0, 1e-3, 1), np.maximum(high, -low) * 1e-3])
    tolerances = [float(f"{SHARE * (size or 1):.2g}") for size in ranges]
    return ActionSpace.vector(len(tolerances), tolerance=tolerances, profile=profile)


def assumptions(space: ActionSpace, names: Sequence[str] | None) -> str:
    """A message with what `plain_space` assumed, for the user to check."""
    tolerances = per_column(space.components[0], "tolerance")
    listed = ", ".join(f"{names[i]} {size:g}" if names else f"{size:g}" for i, size in enumerate(tolerances))
    return (
        f"Assuming {space.width} plain absolute columns, with no rotations and no switches. The tolerance of each "
        f"is {SHARE:.1%} of its range, in stored units: {listed}."
    )


def _sample(episodes: Iterable[Floats]) -> tuple[Floats, Floats, Floats]:
    """Evenly spaced frames, thinned whenever they get too many, and each column's extremes."""
    kept: list[Floats] = []
    stride, seen, size, low, high = 1, 0, 0, np.array(np.inf), np.array(-np.inf)
    for actions in episodes:
        low, high = np.minimum(low, actions.min(axis=0)), np.maximum(high, actions.max(axis=0))
        kept.append(actions[-seen % stride :: stride].copy())
        seen, size = seen + len(actions), size + kept[-1].size
        if size > _SAMPLE_NUMBERS:
            kept, stride = [np.concatenate(kept)[::2].copy()], 2 * stride
            size = kept[0].size
    return np.concatenate(kept), low, high
