"""Action spaces of common robots, as plain tables that `ActionSpace.preset` builds on."""

import itertools
import math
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


_EULER = {"format": "euler", "axes": "xyz"}  # Roll, pitch and yaw about fixed axes.
_DEGREES = {"scale": math.pi / 180, "tolerance": 0.01}
_NORMALIZED = {"scale": 0.01, "tolerance": 0.005}  # LeRobot's -100 to 100, over each joint's calibrated range.


def _with_continuous_gripper(profile: str, parts: list[Table], gripper_scale: float = 1.0) -> list[Table]:
    """An arm whose gripper is a position from 0 to 1. The general profiles have a level there, so it needs its own."""
    gripper = {"name": "gripper", "width": 1, "scale": gripper_scale, "tolerance": 0.01}
    return [part | {"profile": profile} for part in (*parts, gripper)]


def _so100(units: Table) -> list[Table]:
    """LeRobot's SO-100 and SO-101: five joints, and a gripper from 0 to 100 whatever the joints' units."""
    return _with_continuous_gripper("so100", [{"name": "joints", "width": 5} | units], gripper_scale=0.01)


def _droid() -> list[Table]:
    position, rotation = _arm("eef", "absolute", False)
    return _with_continuous_gripper("droid", [position, rotation | _EULER])


def _droid_joint_velocity() -> list[Table]:
    """DROID's joint velocities are not per second: 1 commands a move of 0.2 rad in that frame."""
    (joints,) = _arm("joints7", "delta", False)
    return _with_continuous_gripper("droid_joints", [joints | {"scale": 0.2}])


def _bridge() -> list[Table]:
    position, rotation, gripper = _arm("eef", "delta", True)
    return [position, rotation | _EULER, gripper]


# For each preset: the names of its arms, and the components that each arm has.
PRESETS = {
    f"{'dual_' * dual}{body}_{mode}{'_gripper' * gripper}": (
        ("left", "right") if dual else ("",),
        _arm(body, mode, gripper),
    )
    for dual, body, mode, gripper in itertools.product(
        (False, True), ("eef", "joints6", "joints7"), ("absolute", "delta"), (False, True)
    )
} | {
    "robosuite": (("",), _osc()),
    "libero": (("",), _osc()),
    "so100": (("",), _so100(_DEGREES)),
    "so101": (("",), _so100(_DEGREES)),
    "so100_normalized": (("",), _so100(_NORMALIZED)),
    "so101_normalized": (("",), _so100(_NORMALIZED)),
    "aloha": (("left", "right"), _with_continuous_gripper("aloha", _arm("joints6", "absolute", False))),
    "droid": (("",), _droid()),
    "droid_joint_velocity": (("",), _droid_joint_velocity()),
    "bridge": (("",), _bridge()),
}
