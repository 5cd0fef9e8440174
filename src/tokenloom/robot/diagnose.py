"""Checking an action space against the data: what contradicts it, and the space that would fit."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace

from tokenloom.actions.space import ActionSpace, Component
from tokenloom.robot.diagnosis.evidence import Evidence, part_of
from tokenloom.robot.diagnosis.levels import check_levels
from tokenloom.robot.diagnosis.modes import check_modes
from tokenloom.robot.diagnosis.rotations import check_angles, check_orientations, check_quaternions
from tokenloom.robot.diagnosis.units import check_units
from tokenloom.sources.robot.episodes import Episode

# Each check sees the space as those before it have corrected it.
_CHECKS = check_quaternions, check_modes, check_orientations, check_angles, check_levels, check_units
_MIN_STEPS = 20  # Fewer frames are evidence of nothing.


@dataclass(frozen=True)
class Diagnosis:
    findings: list[str]
    """Sentences, each with the columns that contradict the assumed space, and the evidence."""
    space: ActionSpace | None
    """The assumed space, corrected. None if nothing contradicts it."""


def diagnose(episodes: Sequence[Episode], space: ActionSpace, fps: float | None) -> Diagnosis:
    """Look for wrapping angles, rotations, deltas, velocities, binary grippers and units that `space` does not expect.

    It reads a sample of the episodes, whose width must be that of the space.
    """
    evidence, findings = Evidence(episodes, fps), []
    if len(evidence.rows()) >= _MIN_STEPS:
        for check in _CHECKS:
            for correction in list(check(evidence, space)):
                findings.append(correction.finding)
                space = _with_component(space, correction.component)
    return Diagnosis(findings, space if findings else None)


def short_toml(space: ActionSpace) -> str:
    """The space as `to_toml` gives it, but without default values, and with each list on one line."""

    def lines(settings: ActionSpace | Component) -> str:
        values = ((field, getattr(settings, field.name)) for field in fields(settings) if field.name != "components")
        given = ((field.name, value) for field, value in values if field.default is MISSING or value != field.default)
        return "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in given)

    tables = [f"[[components]]\n{lines(component)}" for component in space.components]
    return "\n".join([lines(space), *tables]).lstrip()


def _with_component(space: ActionSpace, new: Component) -> ActionSpace:
    """The space with `new` in place of whatever had its columns."""
    others = []
    for old in space.components:
        if remaining := [column for column in old.columns if column not in new.columns]:
            others.append(part_of(old, remaining))
    taken = {component.name for component in others}
    names = itertools.chain([new.name], (f"{new.name}_{number}" for number in itertools.count(2)))
    new = replace(new, name=next(name for name in names if name not in taken))
    components = sorted([*others, new], key=lambda component: min(component.columns))
    if [c.columns for c in components] != [c.columns for c in space.components]:
        components = [replace(component, slot=None) for component in components]  # The old slots could overlap.
    return ActionSpace(tuple(components), ignored=space.ignored)
