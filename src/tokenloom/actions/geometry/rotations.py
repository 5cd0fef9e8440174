"""Conversions between rotation formats (rotation vector, Euler, 6D) and unit quaternions (x, y, z, w)."""

import warnings

import numpy as np
from scipy.spatial.transform import Rotation

from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import Component

_TINY = 1e-6


def degenerate(component: Component, values: Floats) -> np.ndarray:
    """Which rows are no rotation: a quaternion of zeros, or a 6D pair of parallel vectors."""
    if values.shape[1] == 3:
        return np.zeros(len(values), bool)
    size = np.linalg.norm(values if values.shape[1] == 4 else np.cross(values[:, :3], values[:, 3:]), axis=1)
    return ~((size > _TINY) & (size < 1 / _TINY))


def to_quaternions(component: Component, values: Floats) -> Floats:
    """Canonical quaternions: q and -q give the same result, and so the same tokens."""
    if component.format == "rotvec":
        rotation = Rotation.from_rotvec(values)
    elif component.format == "euler":
        rotation = Rotation.from_euler(component.axes, values)
    elif values.shape[1] == 4:
        rotation = Rotation.from_quat(values, scalar_first=component.format == "quat_wxyz")
    else:  # Gram-Schmidt: the first direction is kept.
        first = _unit(values[:, :3])
        third = _unit(np.cross(values[:, :3], values[:, 3:]))
        rows = np.stack([first, np.cross(third, first), third], axis=1)
        rotation = Rotation.from_matrix(rows if component.format == "6d_rows" else rows.mT)
    return rotation.as_quat(canonical=True) + 0.0  # No negative zeros, whose sign would pick a direction.


def from_quaternions(component: Component, quaternions: Floats) -> Floats:
    if component.format in ("quat_xyzw", "quat_wxyz"):
        return np.roll(quaternions, int(component.format == "quat_wxyz"), axis=1)
    rotation = Rotation.from_quat(quaternions)
    if component.format == "rotvec":
        return rotation.as_rotvec()
    if component.format == "euler":
        with warnings.catch_warnings(action="ignore"):  # In gimbal lock, the orientation is still right.
            return rotation.as_euler(component.axes)
    matrices = rotation.as_matrix()
    return (matrices if component.format == "6d_rows" else matrices.mT)[:, :2].reshape(-1, 6)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
