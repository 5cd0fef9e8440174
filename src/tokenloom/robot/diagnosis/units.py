"""Finding values that are in other units than a space takes them for."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenloom.actions.fit.tolerances import default_tolerances
from tokenloom.actions.space import ActionSpace, Component, per_column
from tokenloom.robot.diagnosis.evidence import Correction, Evidence, usual_size
from tokenloom.robot.diagnosis.rotations import DEGREE

# For each unit: the largest believable position and step of an arm, and the other units with their factors.
_LIMITS = {"radians": (7.0, 0.5), "metres": (3.0, 0.2)}
_OTHER_UNITS = {"radians": {"degrees": DEGREE}, "metres": {"centimetres": 0.01, "millimetres": 0.001}}
_MAX_PHYSICAL_TOLERANCE = 0.05  # A larger tolerance was meant in the stored units, whatever they are.


def check_units(evidence: Evidence, space: ActionSpace) -> Iterator[Correction]:
    for component in space.components:
        if not (unit := _unit(component)):
            continue
        values = evidence.actions[:, component.columns] * per_column(component, "scale")
        if component.mode == "velocity":
            values = values / (evidence.fps or np.inf)
        size = max(map(usual_size, values.T))
        limit = _LIMITS[unit][component.mode != "absolute"]
        in_degrees = np.allclose(per_column(component, "scale"), DEGREE, rtol=1e-3)
        if in_degrees and component.mode == "absolute" and 0 < size / DEGREE <= math.pi:
            yield Correction(
                f"The values of action {evidence.label(component.columns)} are taken for degrees, but reach only "
                f"{size / DEGREE:.3g}: they look like radians.",
                replace(component, scale=1.0),
            )
        if size <= limit:
            continue
        amount = f"{size:.3g} {unit}" + ("" if component.mode == "absolute" else " a frame")
        finding = (
            f"The values of action {evidence.label(component.columns)} reach {amount} as the space reads them, "
            "which is too much for an arm"
        )
        # Of two other units, the larger is taken only if the motion is then well within the limit.
        margin = 1 if unit == "radians" else 2 if component.mode == "absolute" else 20
        fitting = [(name, factor) for name, factor in _OTHER_UNITS[unit].items() if size * factor <= limit]
        if fitting:
            name, factor = next((each for each in fitting if size * each[1] * margin <= limit), fitting[-1])
            scale = factor if set(per_column(component, "scale")) == {1} else np.multiply(component.scale, factor)
            finding += f": they look like {name}. If they are in another unit, correct the scale."
            if component.mode == "delta" and size <= 1:
                finding += " They may also be positions, or in a controller's units, as in the preset robosuite."
            yield Correction(finding, replace(component, scale=scale))  # type: ignore[arg-type]
        elif component.kind == "linear":
            finding += ", and fits no usual unit. So the suggested tolerances are shares of their ranges."
            yield Correction(finding, replace(component, tolerance=tuple(default_tolerances([values]))))


def _unit(component: Component) -> str | None:
    """Angles are in radians. Other numbers have a known unit only if they are named as in the presets."""
    if component.kind in ("angle", "rotation"):
        return None if component.kind == "rotation" and len(component.columns) > 3 else "radians"
    if component.kind == "level" or max(per_column(component, "tolerance")) > _MAX_PHYSICAL_TOLERANCE:
        return None
    if re.search(r"joint", component.name):
        return "radians"
    return "metres" if re.fullmatch(r"((left|right|eef|ee|tcp)_)*(position|pos|xyz)", component.name) else None
