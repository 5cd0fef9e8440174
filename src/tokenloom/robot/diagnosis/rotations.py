"""Finding quaternions, Euler angles, rotation vectors and single angles among columns that are taken for others."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import ActionSpace, Component
from tokenloom.robot.diagnosis.evidence import Correction, Evidence, owner, rounded, successor, usual_size

DEGREE = round(math.pi / 180, 12)

_MAX_TOLERANCE = 0.01  # In radians.
_EULER_NAMES = re.compile(r"roll\S* \S*pitch\S* \S*yaw|yaw\S* \S*pitch\S* \S*roll|rx \S*ry \S*rz$", re.IGNORECASE)
_JOINT_NAME = re.compile(r"joint|motor|shoulder|elbow|wrist|qpos", re.IGNORECASE)


def check_quaternions(evidence: Evidence, space: ActionSpace) -> Iterator[Correction]:
    """Four neighbouring columns that move, and whose norm stays 1."""
    candidates = []
    for first in range(evidence.width - 3):
        values = evidence.actions[:, first : first + 4]
        gap = np.quantile(np.abs(np.linalg.norm(values, axis=1) - 1), 0.98)
        spreads = evidence.despiked[:, first : first + 4].std(axis=0)
        # Small motion around a point that happens to lie 1 from the origin changes the norm as much as the columns.
        is_unit = gap < min(0.01, 0.1 * spreads.max())
        # Small deltas beside a gripper of -1 or 1 have a norm of 1 too, but there the largest column has two values.
        if is_unit and len(np.unique(values[:, np.abs(values).mean(axis=0).argmax()])) > 2:
            # Columns of zeros make neighbouring windows tie. A pose has its quaternion after three positions.
            candidates.append((round(gap, 6), first != 3, first, gap))
    taken = {column for c in space.components if c.kind == "rotation" and len(c.columns) > 3 for column in c.columns}
    taken |= set(space.ignored)
    for *_, first, gap in sorted(candidates):
        columns = range(first, first + 4)
        old = owner(space, first)
        if not old or taken & set(columns):
            continue
        if not all(episode.actions[:, columns].any(axis=1).all() for episode in evidence.episodes):
            continue  # A row of zeros is no rotation, and would stop the run.
        taken |= set(columns)
        sizes = np.abs(evidence.actions[:, columns]).mean(axis=0)
        named = [evidence.action_names[column].lower().endswith("w") for column in (first, first + 3)]
        order = "xyzw" if (named[1] if any(named) else sizes.argmax() == 3) else "wxyz"
        guess = "" if any(named) else f" The order {order} is a guess; either order is encoded within the tolerance."
        mode = "delta" if old.mode != "absolute" and sizes[order.index("w")] > 0.99 else "absolute"
        yield Correction(
            f"Action {evidence.label(columns)} look like a quaternion, but are not taken for one: their norm stays "
            f"within {gap:.1g} of 1.{guess}",
            successor(
                old, "rotation", columns, kind="rotation", format=f"quat_{order}", mode=mode, tolerance=_MAX_TOLERANCE
            ),
        )


def check_orientations(evidence: Evidence, space: ActionSpace) -> Iterator[Correction]:
    """Three columns of a pose that jump where the orientation does not."""
    for columns, old in _orientation_columns(evidence, space):
        values, label = evidence.despiked[:, columns], evidence.label(columns)
        wraps = [wrap for column in columns if (wrap := find_wraps(evidence, column))]
        if flips := _flips(evidence, columns):
            if old.format != "rotvec":
                yield Correction(
                    f"Action {label} look like a rotation vector, but are not taken for one: they change sign "
                    f"together {flips:,} time(s), at a length of pi.",
                    successor(old, "rotation", columns, kind="rotation", format="rotvec", tolerance=_MAX_TOLERANCE),
                )
        elif wraps and old.format != "euler":
            scale = wraps[0][1]
            # Outside these ranges, or near gimbal lock, decoding would give other angles for the same orientation.
            if (np.abs(values * scale).max(axis=0) <= (math.pi + 0.01, 1.45, math.pi + 0.01)).all():
                axes = "ZYX" if "yaw" in evidence.action_names[columns[0]].lower() else "xyz"
                settings = {"format": "euler", "axes": axes, "scale": scale, "tolerance": _MAX_TOLERANCE}
                yield Correction(
                    f"Action {label} look like Euler angles in {_unit(scale)}, but are not taken for them: they jump "
                    f"by a full turn {sum(count for count, _ in wraps):,} time(s), and the middle one stays within a "
                    f"quarter turn. The axes {axes} are a guess.",
                    successor(old, "rotation", columns, kind="rotation", **settings),
                )


def check_angles(evidence: Evidence, space: ActionSpace) -> Iterator[Correction]:
    """Single columns that wrap around."""
    for old in space.components:
        for column in old.columns:
            if (old.kind, old.mode) == ("linear", "absolute") and (wrap := find_wraps(evidence, column)):
                count, scale = wrap
                values, turn = evidence.despiked[:, column], 2 * math.pi / scale
                spread = usual_size(_wrapped(values - values[0], turn)) * scale
                tolerance = min(_MAX_TOLERANCE, rounded(0.005 * spread) or _MAX_TOLERANCE)
                shifted = f" As an angle, it is decoded within +-{turn / 2:.3g}." if values.max() > 0.6 * turn else ""
                yield Correction(
                    f"Action {evidence.label([column])} looks like an angle in {_unit(scale)} that wraps around, but "
                    f"is taken for a plain number: it jumps by a full turn ({turn:.3g}) {count:,} time(s).{shifted}",
                    successor(old, "angle", [column], kind="angle", scale=scale, tolerance=tolerance),
                )


def _orientation_columns(evidence: Evidence, space: ActionSpace) -> Iterator[tuple[Sequence[int], Component]]:
    """The absolute triples that may be an orientation: by the space, by their names, or by their place in a pose."""
    usual = {6: (3,), 7: (3,), 12: (3, 9), 14: (3, 10)}.get(evidence.width, ())
    for component in space.components:
        if component.mode != "absolute":
            continue
        if component.kind == "rotation" and len(component.columns) == 3:
            yield component.columns, component
        elif component.kind == "linear":
            for first in component.columns:
                columns = range(first, first + 3)
                names = " ".join(evidence.action_names[first : first + 3])
                is_likely = first in usual or _EULER_NAMES.search(names)
                is_joints = _JOINT_NAME.search(f"{component.name} {names}")
                if is_likely and not is_joints and set(columns) <= set(component.columns):
                    yield columns, component


def find_wraps(evidence: Evidence, column: int) -> tuple[int, float] | None:
    """How often a column steps from one end of a full turn to the other, and the factor from its unit to radians."""
    values, steps = evidence.actions[:, column], evidence.steps[:, column]
    if len(np.unique(values)) <= 2:
        return None
    for scale in (1.0, DEGREE):
        turn = 2 * math.pi / scale
        inside = max((np.abs(values - middle) <= 0.505 * turn for middle in (0, turn / 2)), key=np.count_nonzero)
        jumps = (np.abs(steps) > turn / 2) & inside[evidence.rows()] & inside[evidence.rows() + 1]
        if inside.mean() >= 0.98 and jumps.any():
            # The short way round, a wrap is an ordinary step. A spike or a switch is not.
            ordinary = min(turn / 8, max(3 * usual_size(steps[~jumps]), turn / 200))
            count = np.count_nonzero(np.abs(np.abs(steps[jumps]) - turn) <= ordinary)
            if 2 * count >= jumps.sum():
                return int(count), scale
    return None


def _flips(evidence: Evidence, columns: Sequence[int]) -> int:
    """How often three columns jump from v to -v at a length of pi, if that explains their jumps better than wraps."""
    steps = evidence.steps[:, columns]
    jumps = np.linalg.norm(steps, axis=1) > math.pi
    before = evidence.actions[evidence.rows()[jumps]][:, columns]
    as_flip = np.linalg.norm(2 * before + steps[jumps], axis=1)
    as_wrap = np.linalg.norm(_wrapped(steps[jumps], 2 * math.pi), axis=1)
    flips = (as_flip < np.minimum(as_wrap, 0.5)) & (np.abs(np.linalg.norm(before, axis=1) - math.pi) < 0.3)
    is_bounded = np.quantile(np.linalg.norm(evidence.actions[:, columns], axis=1), 0.98) < math.pi + 0.001
    return int(flips.sum()) if is_bounded and 2 * flips.sum() > jumps.sum() else 0


def _wrapped(values: Floats, turn: float) -> Floats:
    return (values + turn / 2) % turn - turn / 2


def _unit(scale: float) -> str:
    return "radians" if scale == 1 else "degrees"
