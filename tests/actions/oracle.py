"""Made-up motion, and a judge of the bound that shares no arithmetic with the codec."""

import functools

import numpy as np
from scipy.spatial.transform import Rotation

from tokenloom.actions import ActionCodec, ActionSpace, Component
from tokenloom.actions.space import dimensions

HORIZON, FPS = 12, 20
VECTOR = ActionSpace.vector(3, tolerance=0.01)
DELTA = ActionSpace.vector(3, "delta", tolerance=0.01)
SPACES = {
    "vector": VECTOR,
    "second order": VECTOR.with_order(2),
    "libero": ActionSpace.preset("libero"),
    "dual": ActionSpace.preset("dual_eef_absolute_gripper", order=2),
    "six of seven": ActionSpace.preset("joints6_delta_gripper"),
    "two profiles": ActionSpace(
        (
            Component("base", (3, 0), mode="velocity", tolerance=0.01, profile="base"),
            Component("wrist", (1,), "angle", tolerance=0.02, order=2, profile="arm"),
            Component("tool", (2,), "level", levels=(5, -1, 2), profile="arm"),
        )
    ),
}


def as_rotation(c, values):
    if c.format == "rotvec":
        return Rotation.from_rotvec(values)
    if c.format == "euler":
        return Rotation.from_euler(c.axes, values)
    if c.format.startswith("quat"):
        return Rotation.from_quat(values[:, [1, 2, 3, 0]] if c.format == "quat_wxyz" else values)
    first, second = values[:, :3], values[:, 3:]
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], 2 if c.format == "6d" else 1))


def spelled(c, vectors):
    """Rotation vectors in the component's format. A rotvec keeps its whole turns."""
    rotation = Rotation.from_rotvec(vectors)
    if c.format == "rotvec":
        return vectors
    if c.format == "euler":
        return rotation.as_euler(c.axes, suppress_warnings=True)
    if c.format.startswith("quat"):
        return rotation.as_quat()[:, [3, 0, 1, 2] if c.format == "quat_wxyz" else slice(None)]
    matrices = rotation.as_matrix()
    return np.hstack([matrices[:, :, 0], matrices[:, :, 1]] if c.format == "6d" else [matrices[:, 0], matrices[:, 1]])


def _unit(c, fps):
    return np.array(c.scale) / (fps if c.mode == "velocity" else 1)


def path(c, actions, fps=FPS):
    """In physical units: an array, or rotations. Deltas and velocities are added up."""
    values = np.asarray(actions, float)[:, list(c.columns)] * _unit(c, fps)
    if c.kind != "rotation":
        return values if c.mode == "absolute" else values.cumsum(0)
    if c.mode == "absolute":
        return as_rotation(c, values)
    matrices = as_rotation(c, values).as_matrix()
    for t in range(1, len(matrices)):
        matrices[t] = matrices[t] @ matrices[t - 1] if c.side == "left" else matrices[t - 1] @ matrices[t]
    return Rotation.from_matrix(matrices)


def distance(c, a, b):
    """(frames, columns), or one column of geodesic angles."""
    if c.kind == "rotation":
        return (a.inv() * b).magnitude()[:, None]
    return np.abs(np.angle(np.exp(1j * (a - b))) if c.kind == "angle" else a - b)


def errors(space, true, decoded, fps=FPS):
    """Each frame's worst error, in tolerances. A level that is not exact is infinitely wrong."""
    assert decoded.shape == tuple(true.shape)
    worst = []
    for c in space.components:
        gap = distance(c, path(c, true, fps), path(c, decoded, fps))
        worst.append((np.where(gap, np.inf, 0) if c.levels else gap / np.array(c.tolerance)).max(1))
    return np.max(worst, 0)


def steps(space, actions, state=None):
    """By column, the largest move in one frame, in physical units."""
    largest = np.zeros(space.width)
    for c in (c for c in space.components if not c.levels):
        first = state if c.mode == "absolute" else np.zeros(space.width)
        points = path(c, np.vstack([first, actions]))
        largest[list(c.columns)] = distance(c, points[:-1], points[1:]).max(0)
    return largest


def walk(space, frames, seed=0, size=0.03):
    """A random walk, in stored units, whose steps are about `size`."""
    rng, actions = np.random.default_rng(seed), np.zeros((frames, space.width))
    for c in space.components:
        values = rng.normal(0, size, (frames, dimensions(c)))
        if c.mode == "absolute":
            values = values.cumsum(0) + rng.normal(0, 2, dimensions(c))
        if c.levels:
            values = np.array(c.levels)[(rng.random(values.shape) < 0.2).cumsum(0) % len(c.levels)]
        actions[:, list(c.columns)] = (spelled(c, values) if c.format else values) / _unit(c, FPS)
    return actions


def at_rest(space, state):
    state = {"current_state": state} if space.needs_state else {}
    return state | ({"previous_first_order": np.zeros(space.width)} if space.needs_previous else {})


def records(space, count=6, frames=40, seed=0):
    episodes = [walk(space, frames, seed + number) for number in range(count)]
    return [{"actions": actions, **at_rest(space, actions[0])} for actions in episodes]


def fit(data, space=VECTOR, **options):
    return ActionCodec.fit(data, space=space, **{"horizon": HORIZON, "vocab_size": 128, "fps": FPS} | options)


@functools.cache
def fitted(space, rate=None):
    """Shared by all tests, as a codec never changes."""
    return fit(records(space), space, rate=rate)


def round_trip(codec, actions, **options):
    return codec.decode(codec.encode(actions, **options), frames=len(actions), **options)


def sample(grammar, seed=0):
    """Finish every row with ids drawn evenly from its mask."""
    rng = np.random.default_rng(seed)
    while not grammar.done.all():
        mask = grammar.mask()
        assert mask.any(1).all(), "a dead end"
        grammar.advance(np.where(mask, rng.random(mask.shape), -1).argmax(1))
    return grammar.tokens
