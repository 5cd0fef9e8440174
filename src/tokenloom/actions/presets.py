"""Ready action spaces, in metres and radians."""

import itertools
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from tokenloom.actions.space import FORMAT_WIDTHS, Component
from tokenloom.core.errors import require, suggest

Table = dict[str, Any]


def _arm(body: str, mode: str, gripper: bool) -> list[Table]:
    """Each kind of arm has one profile, whose last dimension is the gripper's."""
    if body == "eef":
        parts: list[Table] = [
            {"name": "position", "width": 3, "tolerance": 0.005},
            {"name": "rotation", "kind": "rotation", "format": "rotvec", "tolerance": 0.02},
        ]
    else:
        parts = [{"name": "joints", "width": int(body[-1]), "tolerance": 0.01}]
    profile, slot = ("eef", 6) if body == "eef" else ("joints", 7)
    grip = {"name": "gripper", "width": 1, "kind": "level", "levels": (0.0, 1.0), "slot": slot, "profile": profile}
    return [part | {"mode": mode, "profile": profile} for part in parts] + [grip] * gripper


def _osc() -> list[Table]:
    """robosuite's operational-space controller, as LIBERO uses it: world-frame deltas in its own units."""
    position, rotation, gripper = _arm("eef", "delta", True)
    return [position | {"scale": 0.05}, rotation | {"scale": 0.5}, gripper | {"levels": (-1.0, 1.0)}]


# By name: the arms, and the components of each.
PRESETS = {
    f"{'dual_' * dual}{body}_{mode}{'_gripper' * gripper}": (
        ("left", "right") if dual else ("",),
        _arm(body, mode, gripper),
    )
    for dual, body, mode, gripper in itertools.product(
        (False, True), ("eef", "joints6", "joints7"), ("absolute", "delta"), (False, True)
    )
} | {name: (("",), _osc()) for name in ("robosuite", "libero")}


def preset_components(name: str, order: int, changes: Mapping[str, Table]) -> tuple[Component, ...]:
    require(name in PRESETS, f"There is no preset {name!r}. {suggest(name, PRESETS)}")
    arms, parts = PRESETS[name]
    names, keys = [part["name"] for part in parts], [field.name for field in fields(Component)][2:]
    for changed, table in changes.items():
        require(changed in names, f"The preset {name} has no component {changed!r}. {suggest(changed, names)}")
        for key in table:
            require(key in keys, f"A preset's component has no setting {key!r}. {suggest(key, keys)}")
    components, column = [], 0
    for arm, part in itertools.product(arms, parts):
        part = part | changes.get(part["name"], {})
        width = part.pop("width", None) or FORMAT_WIDTHS.get(part["format"], 3)
        if part.get("kind") != "level":
            part.pop("levels", None)  # Of a gripper that was made continuous.
            part.setdefault("order", order)
        part |= {"name": f"{arm}_{part['name']}".lstrip("_"), "arm": arm, "columns": range(column, column + width)}
        components.append(Component(**part))
        column += width
    return tuple(components)
