"""Resizing, turning and cropping frames, and the settings for that."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom import InputError
from tokenloom.robot.modalities.images import ImageEncoder, prepare
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.robot.vision.fit import fit_vision
from tokenloom.robot.vision.record import Camera
from tokenloom.robot.vision.resize import _area_means, resize

SIZES = {"observation.images.top": (480, 640), "observation.images.wrist": (60, 60)}


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@given(*[st.integers(1, 24)] * 4)
def test_a_resized_pixel_is_the_mean_of_its_area(old_height, old_width, height, width):
    frame = noise(old_height, old_width)
    fine = frame.repeat(height, axis=0).repeat(width, axis=1)
    means = fine.reshape(height, old_height, width, old_width, 3).mean(axis=(1, 3))
    assert np.abs(resize(frame, height, width) - means).max() <= 0.5 + 1e-9


@pytest.mark.parametrize(
    ("old", "new"),
    [((480, 640), (96, 128)), ((14, 28), (7, 14)), ((42, 66), (7, 11)), ((257, 2), (1, 1)), ((258, 2), (1, 1))],
)
def test_whole_blocks_are_resized_to_the_bytes_of_the_general_kernel(old, new):
    for frame in (noise(*old), np.full((*old, 3), 255, np.uint8)):
        frame.flags.writeable = False
        assert np.array_equal(resize(frame, *new), _area_means(frame.reshape(len(frame), -1), *new))


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["none", "vertical", "horizontal"])
def test_a_frame_is_rotated_flipped_cropped_and_resized_in_that_order(rotate, flip):
    from PIL import Image

    frame = noise(60, 100)
    picture = Image.fromarray(frame).rotate(-rotate, expand=True)
    flips = {"vertical": Image.Transpose.FLIP_TOP_BOTTOM, "horizontal": Image.Transpose.FLIP_LEFT_RIGHT}
    picture = picture.transpose(flips[flip]) if flip in flips else picture
    config = VisionConfig(size=("16x24",), crop=("4,10,52,42",), rotate=(rotate,), flip=(flip,), channels=("bgr",))
    (camera,) = fit_vision(config, {"top": (60, 100)}, None).cameras
    expected = np.array(picture.crop((4, 10, 52, 42)).reduce(2))[..., ::-1]
    assert np.abs(prepare(camera, frame).astype(int) - expected).max() <= 1
    # The crop covers the same part of a frame that a client sends at another size.
    assert np.array_equal(prepare(camera, frame.repeat(2, axis=0).repeat(2, axis=1)), prepare(camera, frame))


def test_a_prepared_frame_does_not_share_the_clients_buffer():
    frame = noise(16, 16)
    assert not np.shares_memory(prepare(Camera("top", (16, 16), (16, 16)), frame), frame)


def test_each_camera_has_its_own_settings():
    assert [each.size for each in fit_vision(VisionConfig(), SIZES, None).cameras] == [(96, 128), (60, 60)]
    top, wrist = fit_vision(VisionConfig(size=("wrist=32", 48), rotate=("top=-270",)), SIZES, None).cameras
    assert (top.size, top.rotate, wrist.size, wrist.rotate) == ((64, 48), 90, (32, 32), 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": (100_000,)}, "between 16 and 1,024"),
        ({"size": ("2x2",)}, "between 16 and 1,024"),
        ({"size": ("big",)}, "HEIGHTxWIDTH"),
        ({"size": (96, 128)}, "as 96x128"),
        ({"size": ("tpo=32",)}, "is no camera"),
        ({"crop": ("top=0,0,700,480",)}, "within 0,0,640,480"),
        ({"crop": ("0.1,0,1,1",)}, "whole pixels"),
        ({"rotate": (45,)}, "vision.rotate cannot be '45'"),
        ({"channels": ("top=bgr", "top=rgb")}, "two values"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        fit_vision(VisionConfig(**settings), SIZES, None)


def test_shifts_reach_every_corner_and_move_a_history_as_one():
    vision = fit_vision(VisionConfig(history=3, shift=0.1), {"top": (20, 30)}, None)
    rows, columns = np.indices((20, 30), np.uint8)
    frames = np.array([np.dstack([rows, columns, np.full_like(rows, time)]) for time in (7, 8)])
    (centred,) = ImageEncoder(vision)([[frames]], shifted=False)["camera0"]
    assert np.array_equal(centred, frames[[0, 0, 1], 2:18, 3:27])
    corners = ImageEncoder(vision)([[frames]] * 400, shifted=True)["camera0"][:, :, 0, 0, :2]
    assert (corners == corners[:, :1]).all()
    assert set(map(tuple, corners[:, 0].tolist())) == {(top, left) for top in range(5) for left in range(7)}
