"""The decoded path is within the tolerance of the true one, whatever the space and the motion."""

import itertools

import numpy as np
import pytest
import torch
from actions.oracle import DELTA, FPS, SPACES, VECTOR, at_rest, errors, fit, fitted, records, round_trip, spelled, walk
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tokenloom.actions import ActionSpace, Component
from tokenloom.core.errors import InputError

MODES = ("absolute", "delta", "velocity")
FORMATS = [
    {"format": "rotvec", "columns": range(3), "scale": 0.5},
    {"format": "quat_xyzw", "columns": range(4)},
    {"format": "quat_wxyz", "columns": range(4)},
    {"format": "euler", "columns": range(3), "axes": "xyz", "scale": np.pi / 180},
    {"format": "euler", "columns": range(3), "axes": "ZYZ"},
    {"format": "6d", "columns": range(6)},
    {"format": "6d_rows", "columns": range(6)},
]
NUMBERS = [
    Component("it", (2, 0, 1), kind, mode, (0.01, 0.3, 1e-4), (1, -0.05, 57), order=order, profile="vector3")
    for kind, mode, order in itertools.product(("linear", "angle"), MODES, (1, 2))
]
ROTATIONS = [
    Component("it", kind="rotation", mode=mode, tolerance=0.02, side=side, order=order, profile="vector3", **spelling)
    for spelling, mode, side, order in itertools.product(FORMATS, MODES, ("left", "right"), (1, 2))
    if mode != "velocity" or spelling["format"] == "rotvec"
]


def label(c):
    return f"{c.format or c.kind}{c.axes or ''}-{c.mode}-{c.side}-{c.order}"


def worst(space, actions, state):
    """With a vocabulary that was fitted on other, gentle motion."""
    return errors(space, actions, round_trip(fitted(VECTOR), actions, space=space, fps=FPS, **at_rest(space, state)))


@pytest.mark.parametrize("component", NUMBERS + ROTATIONS, ids=label)
def test_slow_and_violent_motion_keeps_the_bound(component):
    space = ActionSpace((component,))
    for frames, size in ((1, 1.0), (12, 0.0), (100, 0.002), (100, 0.05), (100, 9.0)):
        actions = walk(space, frames + 1, frames, size)
        assert worst(space, actions[1:], actions[0]).max() <= 1
    assert worst(space, actions[1:], actions[0]).max() > 0.7, "the grid is finer than it need be"


@pytest.mark.parametrize("component", ROTATIONS, ids=label)
def test_half_turns_whole_turns_and_gimbal_lock(component):
    space, angles = ActionSpace((component,)), np.pi * np.array([0, 1, 0, -1, 1 - 1e-9, 1 + 1e-9, 0.5, 2, 3, 7.5])
    vectors = np.vstack([np.outer(angles, axis) for axis in (*np.eye(3), np.ones(3) / 3**0.5)])
    actions = spelled(component, vectors) / component.scale * (FPS if component.mode == "velocity" else 1)
    assert worst(space, actions, actions[0]).max() <= 1


@settings(max_examples=150)
@given(
    st.sampled_from(NUMBERS + [c for c in ROTATIONS if len(c.columns) == 3]),
    arrays(np.float32, st.tuples(st.integers(2, 30), st.just(3)), elements=st.floats(-4096, 4096, width=32)),
)
def test_any_float32_input_keeps_the_bound(component, actions):
    assert worst(ActionSpace((component,)), actions[1:], actions[0]).max() <= 1


@pytest.mark.parametrize("name", SPACES)
@given(frames=st.integers(1, 40), seed=st.integers(0, 999), size=st.sampled_from([0, 0.01, 0.1, 30]))
@settings(max_examples=25)
def test_whole_spaces_keep_the_bound_and_the_shape(name, frames, seed, size):
    space = SPACES[name]
    before, *_ = actions = walk(space, frames + 1, seed, size)
    context = at_rest(space, before) | ({"previous_first_order": -before} if space.needs_previous else {})
    assert errors(space, actions[1:], round_trip(fitted(space), actions[1:], **context)).max() <= 1


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("mode", ["absolute", "delta"])
def test_values_at_the_edge_of_the_range(mode, order):
    space = ActionSpace.vector(3, mode, tolerance=0.01, order=order)
    points = 2**31 * 0.02 * np.resize([1, -1], (41, 1)) + np.arange(123).reshape(41, 3) * 0.01
    actions = points[1:] if mode == "absolute" else np.diff(points[1:], axis=0, prepend=0)
    assert worst(space, actions, points[0]).max() <= 1
    actions[7, 1] = 1e30
    with pytest.raises(InputError, match=r"frame 7, column 1.*units"):
        worst(space, actions, points[0])


def test_constant_nearly_constant_and_outlying_columns_are_fitted():
    data = records(VECTOR)
    for record in data:
        record["actions"][:, :2] = 0.7 + record["actions"][:, :2] * [0, 1e-9]
    data[1]["actions"][20, 2] *= 1000
    codec = fit(data)
    for record in (*data, *records(VECTOR, 1, seed=50)):
        assert errors(VECTOR, record["actions"], round_trip(codec, **record)).max() <= 1


def test_deltas_too_small_for_a_cell_do_not_drift():
    actions = np.full((20_000, 3), 0.003)
    assert errors(DELTA, actions, round_trip(fitted(DELTA), actions)).max() <= 1


@pytest.mark.parametrize("kind", [{"kind": "angle"}, {"kind": "rotation", "format": "euler", "axes": "xyz"}])
def test_179_to_minus_179_degrees_is_a_move_of_two(kind):
    space = ActionSpace((Component("it", range(3), tolerance=0.01, scale=np.pi / 180, profile="vector3", **kind),))
    across, plain = (
        fitted(VECTOR).encode([[0, 0, end]], current_state=[0, 0, start], space=space)
        for start, end in ((179, -179), (0, 2))
    )
    assert across == plain


def test_opposite_quaternions_encode_alike():
    space = ActionSpace((Component("it", range(4), "rotation", tolerance=0.02, format="quat_xyzw"),))
    actions = np.vstack([walk(space, 30), np.eye(4)])  # The last are half turns apart.
    flipped = actions * np.random.default_rng(0).choice([-1, 1], (34, 1))
    ids = [fitted(space).encode(each, current_state=each[0]) for each in (actions, -actions, flipped)]
    assert ids[0] == ids[1] == ids[2]
    for half_turn in np.eye(4)[:3]:  # Either way round is as short.
        ids = fitted(space).encode([[half_turn], [0 - half_turn]], current_state=[0, 0, 0, 1])
        assert ids[0] == ids[1]


@pytest.mark.parametrize("levels", [(0, 1), (1, 0), (-1, 1), (1, -1), (0.04, 0.0, 0.085)])
def test_grippers_keep_their_values_and_their_switch_frames(levels):
    space = ActionSpace((Component("grip", (0, 1), "level", levels=levels),))
    actions = walk(space, 100, 77)
    np.testing.assert_array_equal(round_trip(fitted(space), actions + 0.001), actions)
    np.testing.assert_array_equal(round_trip(fitted(space), np.full((3, 2), levels[-1])), levels[-1])
    actions[5, 1] = np.mean(levels[:2])
    with pytest.raises(InputError, match=r"frame 5, column 1.*continuous gripper"):
        fitted(space).encode(actions)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_tensors_go_wherever_arrays_do(dtype):
    tensor = torch.tensor(walk(VECTOR, 12), dtype=dtype, requires_grad=True)
    actions, codec = tensor.detach().double().numpy(), fit(tensor, current_state=tensor[0])
    assert codec.fingerprint == fit(actions, current_state=actions[0]).fingerprint
    ids = codec.encode(tensor, current_state=tensor[0])
    assert codec.encode(torch.stack([tensor] * 2), current_state=tensor[0]) == [ids] * 2
    assert errors(VECTOR, actions, codec.decode(torch.tensor(ids), current_state=tensor[0])).max() <= 1
