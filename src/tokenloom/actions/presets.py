"""Action spaces of common robots, in metres and radians, as plain tables that `ActionSpace.preset` builds on."""

import itertools
from typing import Any

Table = dict[str, Any]  # The arguments of a `Component`, with a `width` in place of its columns.


def _arm(body: str, mode: str, gripper: bool) -> list[Table]:
    """The components of one arm. Each kind of arm has one profile, whose last dimension is the gripper's."""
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


# For each preset: the names of its arms, and the components that each arm has.
PRESETS = {
    f"{'dual_' * dual}{body}_{mode}{'_gripper' * gripper}": (
        ("left", "right") if dual else ("",),
        _arm(body, mode, gripper),
    )
    for dual, body, mode, gripper in itertools.product(
        (False, True), ("eef", "joints6", "joints7"), ("absolute", "delta"), (False, True)
    )
} | {name: (("",), _osc()) for name in ("robosuite", "libero")}
