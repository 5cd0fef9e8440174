"""Telling absolute actions from deltas and velocities."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenloom.actions.fit.tolerances import default_tolerances
from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import ActionSpace, Component, Mode, per_column
from tokenloom.robot.diagnosis.evidence import (
    Correction,
    Evidence,
    clip_spikes,
    is_plain,
    part_of,
    rounded,
    usual_size,
)
from tokenloom.robot.diagnosis.rotations import find_wraps

_VELOCITY_NAME = re.compile(r"(?<![a-z])(q?vel|velocity|velocities|speed|twist|v[xyz])(?![a-z])")
_DELTA_NAME = re.compile(r"(?<![a-z])(deltas?|d_?[xyz]|d_?(roll|pitch|yaw))(?![a-z])")
_STEP_SHARE = 0.05  # The tolerance of a delta or a velocity, as a share of a large step.
_MEANINGS = {"absolute": "absolute positions", "delta": "deltas (a change per frame)", "velocity": "velocities"}
_NAMES = {"absolute": "absolute", "delta": "deltas", "velocity": "velocities"}


@dataclass(frozen=True)
class Verdict:
    """The mode of one action column, and the reason."""

    mode: Mode
    reason: str
    """A clause with a {} for each of `figures`. Columns with the same reason are reported together."""
    figures: tuple[float, ...] = ()
    is_measured: bool = False
    """Whether the state shows that it is per frame or per second, and not only that it is relative."""


def check_modes(evidence: Evidence, space: ActionSpace) -> Iterator[Correction]:
    verdicts = _judge_columns(evidence)
    for component in space.components:
        if component.kind == "level" or (component.kind == "rotation" and len(component.columns) > 3):
            continue
        known = {column: verdicts[column] for column in component.columns if column in verdicts}
        wrong: dict[Mode, list[int]] = defaultdict(list)
        for column, verdict in known.items():
            if _contradicts(verdict, component):
                wrong[verdict.mode].append(column)
        for mode, columns in wrong.items():
            reasons = _reasons(evidence, {column: known[column] for column in columns})
            if component.kind == "rotation" or (mode == "absolute" and len(columns) == len(known)):
                if 2 * len(columns) <= len(known):
                    continue
                columns = list(component.columns)
            yield Correction(
                f"The values of action {evidence.label(columns)} look like {_MEANINGS[mode]}, but are taken for "
                f"{_MEANINGS[component.mode]}: {reasons}.",
                _with_mode(evidence, part_of(component, columns), mode, len(columns) < len(component.columns)),
            )


def _judge_columns(evidence: Evidence) -> dict[int, Verdict]:
    """A verdict on each action column for which there is clear evidence."""
    following = _following(evidence)
    verdicts = _predicting_changes(evidence, following)
    for column in sorted(set(range(evidence.width)) - verdicts.keys()):
        values = evidence.despiked[:, column]
        name = _words(evidence.action_names[column])
        followed = int(following[column].argmax()) if following.size else None
        if followed is not None and following[column, followed] < 0.95:
            followed = None
        state_name = "" if followed is None else _words(evidence.state_names[followed])
        is_contradicted = state_name and not _says_relative(state_name)
        if _says_relative(name) and not is_contradicted:
            per_second = _VELOCITY_NAME.search(name) and evidence.fps
            verdicts[column] = Verdict("velocity" if per_second else "delta", "the name says so")
        elif followed is None:
            if verdict := _judge_alone(evidence, column):
                verdicts[column] = verdict
        elif values.std() and not _says_relative(state_name):
            reason = "the action follows a state column (correlation {})"
            verdicts[column] = Verdict("absolute", reason, (following[column, followed],))
    return _with_neighbours(evidence, verdicts)


def _following(evidence: Evidence) -> Floats:
    """The correlation of each action column with each state column, which may lag behind if it has the same units."""
    actions, states = evidence.despiked, clip_spikes(evidence.states)
    following = _correlations(actions, states)
    has_same_units = _is_near(actions.std(axis=0)[:, None] / states.std(axis=0).clip(1e-30), 1)
    for lag in (3, 8):
        if len(rows := evidence.rows(lag)) > len(actions) / 2:
            later = _correlations(actions[rows], states[rows + lag])
            following = np.where(has_same_units, np.maximum(following, later), following)
    return following


def _predicting_changes(evidence: Evidence, following: Floats) -> dict[int, Verdict]:
    """The columns to which the change of some state column is proportional, in the same frame or the next."""
    rows = evidence.rows(2)
    if not evidence.states.size or not len(rows):
        return {}
    actions = clip_spikes(evidence.actions[rows])
    # A state column that an action follows is commanded by position. On a circle, x would else predict the change of y.
    is_commanded = following.max(axis=0) >= 0.95
    found: dict[int, tuple[float, float]] = {}
    for lag in (0, 1):
        changes = clip_spikes(evidence.states[rows + lag + 1] - evidence.states[rows + lag])
        cosines = np.abs(_cosines(actions, changes))
        gains = np.abs(actions.T @ changes) / np.square(actions).sum(axis=0).clip(1e-300)[:, None]
        # Only a fit through the origin counts, and only one that a constant offset does not explain.
        fits = np.minimum(cosines, np.abs(_correlations(actions, changes))) * ~is_commanded
        has_known_unit = _is_near(gains, 1) | _is_near(gains * (evidence.fps or 0), 1)
        fits[fits < np.where(has_known_unit, 0.8, 0.9)] = 0
        # A delta that equals the change needs no variation. A gripper that stays at 1 only equals a frame counter's.
        is_equal = (cosines > 0.999) & (np.abs(gains - 1) < 0.01) & (np.abs(actions) != 1).any(axis=0)[:, None]
        fits = np.where(is_equal, cosines, fits)
        for column, state in enumerate(fits.argmax(axis=1)):
            if fits[column, state] > found.get(column, (0, 0))[0]:
                found[column] = fits[column, state], gains[column, state]

    verdicts = {}
    for column, (fit, gain) in found.items():
        reason = "a state column changes by {} times the action in a frame"
        is_rate = bool(evidence.fps and _is_near(gain * evidence.fps, 1))
        is_measured = is_rate or bool(_is_near(gain, 1))
        if is_rate:
            reason += f", so the action is per second at {evidence.fps:g} fps"
        elif not is_measured and evidence.fps:
            is_rate = bool(_VELOCITY_NAME.search(_words(evidence.action_names[column])))
        verdicts[column] = Verdict(
            "velocity" if is_rate else "delta", reason + " (correlation {})", (gain, fit), is_measured
        )
    return verdicts


def _judge_alone(evidence: Evidence, column: int) -> Verdict | None:
    """What the column's own values show, where no state column helps."""
    values, rows = evidence.despiked[:, column], evidence.rows()
    before, after = values[rows], values[rows + 1]
    if len(np.unique(values)) < 3:
        return None
    if wraps := find_wraps(evidence, column):
        return Verdict("absolute", "the action jumps by a full turn {} time(s), as an angle does", (wraps[0],))
    if _is_centred(values):
        stops = np.count_nonzero((before != 0) & (after == 0)) / len(evidence.firsts)
        holds = before[before == after]
        if stops >= 2 and np.mean(values == 0) >= 0.05 and 2 * np.count_nonzero(holds) < len(holds):
            reason = "the action takes both signs, keeps returning to exactly 0, and rests there in {}% of the frames"
            return Verdict("delta", reason, (100 * np.mean(values == 0),))
        # A joint at rest scatters too, but by far less than the others move.
        is_large = values.std() > 0.02 * evidence.largest_spread
        if len(rows) >= 100 and is_large and (memory := _correlations(before[:, None], after[:, None]).item()) < 0.4:
            reason = "the action scatters around 0, and unlike a position is far from the last one (correlation {})"
            return Verdict("delta", reason, (memory,))
    start, step = _rms(values[evidence.firsts]), _rms(after - before)
    if len(evidence.firsts) >= 3 and 0 < 30 * step < start and start > 0.5 * _rms(values):
        reason = "episodes begin at a size of {}, not at rest, and the action changes by only {} a frame"
        return Verdict("absolute", reason, (start, step))
    return None


def _with_neighbours(evidence: Evidence, verdicts: dict[int, Verdict]) -> dict[int, Verdict]:
    """Where most columns are relative, so is one that hardly moves or has no state, if it rests at 0 as they do."""
    relative = [verdict for verdict in verdicts.values() if verdict.mode != "absolute"]
    if not relative:
        return verdicts
    measured = [verdict for verdict in relative if verdict.is_measured]
    mode = Counter(verdict.mode for verdict in measured or relative).most_common(1)[0][0]
    completed = dict(verdicts)
    for column, values in enumerate(evidence.despiked.T):
        if column in verdicts:
            if measured and verdicts[column].mode != "absolute" and not verdicts[column].is_measured:
                completed[column] = replace(verdicts[column], mode=mode, is_measured=True)
        elif 3 * len(relative) > evidence.width and "grip" not in evidence.action_names[column].lower():
            rests_at_zero = _is_centred(values) and np.median(np.abs(values)) < 0.5 * usual_size(values)
            is_unused = not values.any() and column < evidence.width - 1  # The last one may be a gripper.
            if rests_at_zero or is_unused:
                completed[column] = Verdict(mode, "the action rests at 0, as the others do", (), bool(measured))
    return completed


def _contradicts(verdict: Verdict, component: Component) -> bool:
    if "absolute" in (verdict.mode, component.mode):
        return verdict.mode != component.mode
    # A scale may already turn a velocity into a delta.
    return verdict.mode != component.mode and verdict.is_measured and set(per_column(component, "scale")) == {1}


def _with_mode(evidence: Evidence, component: Component, mode: Mode, is_part: bool) -> Component:
    """Tolerances in physical units are kept. Those of plain numbers are chosen again, for the path that is encoded."""
    if component.kind == "rotation" and mode == "velocity":
        component = replace(component, format="rotvec", axes=None)
    if not is_plain(component):
        return replace(component, mode=mode, name=f"{component.name}_{_NAMES[mode]}" if is_part else component.name)
    values = evidence.despiked[:, component.columns] * per_column(component, "scale")
    if mode == "absolute":
        tolerances = default_tolerances([values])
    else:
        frame = 1 / evidence.fps if evidence.fps and mode == "velocity" else 1
        sizes = [usual_size(column) * frame for column in values.T]
        tolerances = [rounded(_STEP_SHARE * (size or max(sizes) or 1)) for size in sizes]
    return replace(component, mode=mode, name=_NAMES[mode], tolerance=tuple(tolerances))


def _reasons(evidence: Evidence, verdicts: dict[int, Verdict]) -> str:
    """Each reason once, with the range of its figures."""
    groups = defaultdict(list)
    for column, verdict in verdicts.items():
        groups[verdict.reason].append(column)
    clauses = []
    for reason, columns in groups.items():
        figures = zip(*(verdicts[column].figures for column in columns), strict=True)
        clause = reason.format(*map(_span, figures))
        clauses.append(f"in {evidence.label(columns).partition(' (')[0]}, {clause}" if len(groups) > 1 else clause)
    return "; ".join(clauses)


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{rounded(value):g}" for value in (min(values), max(values))))


def _words(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _says_relative(name: str) -> bool:
    return bool(_VELOCITY_NAME.search(name) or _DELTA_NAME.search(name))


def _is_centred(values: Floats) -> bool:
    return bool(values.min() < 0 < values.max() and abs(values.mean()) < 0.7 * values.std())


def _is_near(values: Floats | float, target: float) -> np.ndarray:
    return np.abs(np.asarray(values) / target - 1) < 0.3


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _cosines(left: Floats, right: Floats) -> Floats:
    """The cosine between each column of `left` and each of `right`. It is 0 for a column of zeros."""
    return left.T @ right / np.outer(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0)).clip(1e-300)


def _correlations(left: Floats, right: Floats) -> Floats:
    # Subtracting the first row makes a constant column exactly 0, which subtracting its rounded mean does not.
    left, right = left - left[0], right - right[0]
    return _cosines(left - left.mean(axis=0), right - right.mean(axis=0))
