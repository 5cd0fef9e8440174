"""Finding two-valued columns, such as binary grippers, and levels that do not fit the data."""

from collections.abc import Iterator

import numpy as np

from tokenloom.actions.fit.tolerances import default_tolerances
from tokenloom.actions.space import ActionSpace, Component, per_column
from tokenloom.robot.diagnosis.evidence import Correction, Evidence, part_of, successor

_NOISE = 0.01  # Values this close, as a share of the gap between two levels, count as the same.


def check_levels(evidence: Evidence, space: ActionSpace) -> Iterator[Correction]:
    for component in space.components:
        for column in component.columns:
            if component.kind == "level":
                yield from _check_given_levels(evidence, part_of(component, [column]))
            elif component.kind == "linear" and (component.mode == "absolute" or _is_gripper(evidence, column)):
                yield from _check_number(evidence, component, column)


def _check_number(evidence: Evidence, component: Component, column: int) -> Iterator[Correction]:
    if levels := _two_values(evidence, column):
        share = np.mean(evidence.actions[:, column] > np.mean(levels))
        yield Correction(
            f"Action {evidence.label([column])} takes only the values {levels[0]:g} and {levels[1]:g} "
            f"({1 - share:.0%} and {share:.0%} of the frames), like a binary gripper, but is taken for a continuous "
            "number.",
            successor(component, "gripper", [column], kind="level", levels=levels),
        )


def _is_gripper(evidence: Evidence, column: int) -> bool:
    """Among deltas, two values may also be moving and resting. So it takes the name, or both of -1 and 1."""
    values = evidence.actions[:, column]
    return "grip" in evidence.action_names[column].lower() or (values.min(), values.max()) == (-1, 1)


def _check_given_levels(evidence: Evidence, component: Component) -> Iterator[Correction]:
    (column,) = component.columns
    given = np.sort(component.levels)
    values, gap = evidence.actions[:, column], np.diff(given).min()
    distances = np.abs(values[:, None] - given)
    label = evidence.label([column])
    stated = f"the levels {', '.join(f'{level:g}' for level in given)}"
    if levels := _two_values(evidence, column):
        if np.abs(np.array(levels)[:, None] - given).min(axis=1).max() > _NOISE * gap:
            finding = f"Action {label} takes the values {levels[0]:g} and {levels[1]:g}, not {stated}."
            yield Correction(finding, successor(component, "gripper", [column], kind="level", levels=levels))
        return
    slack = gap / 4 if component.tolerance is None else per_column(component, "tolerance")[0]
    far = np.count_nonzero(distances.min(axis=1) > slack)
    is_flattened = np.ptp(distances.argmin(axis=1)) == 0 and np.ptp(evidence.despiked[:, column]) > 3 * _NOISE * gap
    if far or is_flattened:
        problem = f"{far:,} of {len(values):,} values are far from all" if far else "every value rounds to the same one"
        yield Correction(
            f"Action {label} runs from {values.min():.3g} to {values.max():.3g}, which does not fit "
            f"{stated}: {problem} of them.",
            successor(component, "gripper", [column], tolerance=default_tolerances([values[:, None]])[0]),
        )


def _two_values(evidence: Evidence, column: int) -> tuple[float, float] | None:
    """The column's two values, if it switches between them and takes no other."""
    values = evidence.actions[:, column]
    low, high = values.min(), values.max()
    noise = _NOISE * (high - low)
    is_high = values > high - noise
    is_rare = min(is_high.sum(), (~is_high).sum()) < max(3, 0.01 * len(values))
    if is_rare or np.abs(evidence.steps[:, column]).max() <= noise:
        return None  # It is a constant with a spike, or it differs only between episodes.
    # One other value anywhere would stop the run, so the episodes outside the sample are read too.
    for each in (values, *(episode.actions[:, column] for episode in evidence.episodes)):
        if np.minimum(np.abs(each - low), np.abs(each - high)).max() > noise:
            return None
    return float(f"{np.median(values[~is_high]):.6g}"), float(f"{np.median(values[is_high]):.6g}")
