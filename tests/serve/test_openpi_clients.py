"""What the clients of openpi's examples send and assert, against policies that were trained on their robots' data."""

import json

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from footage import image_cells
from PIL import Image
from robots import tiny_policy

from tokenloom import load, train
from tokenloom.core.errors import InputError
from tokenloom.robot.vision import client
from tokenloom.robot.vision.record import Camera, Vision
from tokenloom.serve.clients import without_automatic_turn
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.server import build_server

FRAMES = 12
ALOHA_CAMERAS = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")
DROID_CAMERAS = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")


def walk(width, seed=0):
    """A random walk. Its last column is the same at any width, as a gripper's is among actions and states."""
    return 0.5 + np.random.default_rng(seed).normal(0, 0.01, (width, FRAMES)).cumsum(1)[::-1].T


def scene(height, width, blue=0):
    """A picture that every flip and turn changes. Its `blue` tells the cameras apart."""
    rows, columns = np.meshgrid(np.linspace(40, 240, height), np.linspace(40, 240, width), indexing="ij")
    return np.stack([rows, columns, np.full_like(rows, blue)], axis=-1).astype(np.uint8)


def clip(height, width, blue=0):
    return np.stack([scene(height, width, blue)] * FRAMES)


def padded(frame):
    """The frame as the clients send it: shrunk or enlarged to fit 224x224, between black bars."""
    height = 224 * frame.shape[0] // frame.shape[1]
    square, top = np.zeros((224, 224, 3), np.uint8), (224 - height) // 2
    square[top : top + height] = Image.fromarray(frame).resize((224, height), Image.Resampling.BILINEAR)
    return square


def write_aloha(folder, cameras):
    folder.mkdir()
    for number in range(4):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = walk(14, number)
            for position, camera in enumerate(cameras):
                file[f"observations/images/{camera}"] = clip(48, 64, 60 * position)
    return folder


def write_libero(path):
    """LIBERO's HDF5, whose frames are upside down."""
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["bddl_file_name"] = "task.bddl"
        for number in range(4):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.c_[walk(6, number) - 0.5, np.where(np.arange(FRAMES) < 6, -1, 1)]
            demo["obs/ee_states"], demo["obs/gripper_states"] = walk(6, number), walk(2, number)
            demo["obs/agentview_rgb"] = clip(32, 32)[:, ::-1]
            demo["obs/eye_in_hand_rgb"] = clip(32, 32, 60)[:, ::-1]
    return path


def write_converted(root, fps, widths, clips):
    """A LeRobot data set with the bare keys that openpi's converters write, and two tasks."""
    tasks = ["open the drawer", "close the drawer"]
    for folder in ("meta", "data/chunk-000"):
        (root / folder).mkdir(parents=True)
    for number in range(4):
        columns = {key: walk(width, number).tolist() for key, width in widths.items()}
        columns |= {key: image_cells(frames, "struct") for key, frames in clips.items()}
        columns |= {"frame_index": list(range(FRAMES)), "episode_index": [number] * FRAMES}
        columns["task_index"] = [number % 2] * FRAMES
        pyarrow.parquet.write_table(pyarrow.table(columns), root / f"data/chunk-000/episode_{number:06d}.parquet")
    features = {key: {"dtype": "float32", "shape": [width], "names": [key]} for key, width in widths.items()}
    features |= {key: {"dtype": "image", "shape": frames.shape[1:]} for key, frames in clips.items()}
    features |= {key: {"dtype": "int64", "shape": [1]} for key in ("frame_index", "episode_index", "task_index")}
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": fps, "features": features}))
    lines = [json.dumps({"task_index": number, "task": task}) for number, task in enumerate(tasks)]
    (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    return root


def trained(data, space, changes=None):
    settings = {"data.cameras": "all", "vision": {"size": 16, "keypoints": 4}, "train.steps": 4}
    settings |= {"robot.space": space, "robot.tolerance": [], "policy.vocab_size": 256, "policy.samples": 1}
    train(tiny_policy(data.with_name("run"), data, settings).override(changes or {}))
    return data.with_name("run")


@pytest.fixture
def seen(monkeypatch):
    """For each camera, the last frame that the network was given."""
    frames, prepare = {}, client.prepare

    def recording(camera, frame):
        frames[camera.name] = prepare(camera, frame)
        return frames[camera.name]

    monkeypatch.setattr(client, "prepare", recording)
    return frames


def shows(frame, blue=0):
    """Whether the frame is the upright scene of that camera, with no bars."""
    return np.abs(frame.astype(int) - scene(*frame.shape[:2], blue)).max() < 12


@pytest.mark.parametrize(("cameras", "horizon"), [(ALOHA_CAMERAS, 25), (("top",), 10)], ids=["real", "simulated"])
def test_aloha(cameras, horizon, serve, dial, seen, tmp_path, caplog):
    run = trained(write_aloha(tmp_path / "data", cameras), "aloha", {"robot.fps": 50})
    assert "reset_pose" not in dial(serve(load(run)))[0]
    metadata, ask = dial(serve(load(run), reset_pose=(0, -1.5, 1.5, 0, 0, 0)))
    assert metadata["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0] and metadata["fps"] == {metadata["robots"][0]: 50}
    (limits,) = metadata["limits"].values()
    assert len(limits["actions"]) == len(limits["states"]) == len(limits["max_step"]) == 14
    sent = ALOHA_CAMERAS[: len(cameras)]
    images = {key: padded(scene(480, 640, 60 * n)).transpose(2, 0, 1) for n, key in enumerate(sent)}
    assert ask({"state": walk(14)[0], "images": images})[horizon - 1].shape == (14,)
    assert all(shows(seen[f"observations/images/{camera}"], 60 * n) for n, camera in enumerate(cameras))
    assert ("'images.cam_high' is taken for the camera" in caplog.text) == (cameras == ("top",))


def libero_message():
    """The client turns the simulator's upside-down frames by 180°, which leaves them mirrored."""
    images = {"observation/image": scene(256, 256), "observation/wrist_image": scene(256, 256, 60)}
    message = {key: padded(frame[:, ::-1]) for key, frame in images.items()}
    return message | {"observation/state": walk(8)[0], "prompt": "open the drawer"}


def test_libero_with_a_policy_from_its_hdf5_files(serve, dial, seen, tmp_path, caplog):
    run = trained(write_libero(tmp_path / "demo.hdf5"), "libero", {"vision.flip": "vertical"})
    assert dial(serve(load(run), execute=5))[1](libero_message()).shape == (5, 7)
    assert shows(seen["obs/agentview_rgb"]) and shows(seen["obs/eye_in_hand_rgb"], 60)
    assert "They are turned back" in caplog.text

    dial(serve(load(run), turned_images=False))[1](libero_message())
    assert shows(seen["obs/agentview_rgb"][::-1, ::-1])
    assert without_automatic_turn(load(run), ServeConfig()).turned_images is False
    assert without_automatic_turn(load(run), ServeConfig(turned_images=True)).turned_images

    nested = {"agentview": scene(32, 32)[:, ::-1], "eye_in_hand": scene(32, 32, 60)[:, ::-1].transpose(2, 0, 1)}
    dial(serve(load(run), turned_images=True))[1]({"state": walk(8)[0], "images": nested})
    assert shows(seen["obs/agentview_rgb"]) and shows(seen["obs/eye_in_hand_rgb"], 60)


def test_libero_with_a_policy_from_the_converted_set(serve, dial, seen, tmp_path):
    clips = {"image": clip(32, 32)[:, :, ::-1], "wrist_image": clip(32, 32, 60)[:, :, ::-1]}
    data = write_converted(tmp_path / "data", 10, {"state": 8, "actions": 7}, clips)
    run = trained(data, "joints7_delta", {"vision.flip": "horizontal"})
    assert len(dial(serve(load(run)))[1](libero_message())) >= 5
    assert shows(seen["image"]) and shows(seen["wrist_image"], 60)


@pytest.fixture(scope="module")
def droid(tmp_path_factory):
    clips = {camera: clip(18, 32, 60 * n) for n, camera in enumerate(DROID_CAMERAS)}
    widths = {"joint_position": 7, "gripper_position": 1, "actions": 8}
    data = write_converted(tmp_path_factory.mktemp("droid") / "data", 15, widths, clips)
    return trained(data, "droid_joint_velocity", {"data.cameras": DROID_CAMERAS[::2], "policy.horizon": 10})


def droid_message():
    return {
        "observation/exterior_image_1_left": padded(scene(720, 1280)),
        "observation/wrist_image_left": padded(scene(720, 1280, 120)),
        "observation/joint_position": walk(7)[0],
        "observation/gripper_position": walk(1)[0],
        "prompt": "open the drawer",
    }


def test_droid(droid, serve, dial, seen, caplog):
    metadata, ask = dial(serve(load(droid), answer_frames=10, execute=8))
    assert (metadata["answer_frames"], metadata["action_horizon"], *metadata["fps"].values()) == (10, 8, 15)
    for changes in ({}, {"observation/gripper_position": 0.5}, {"reset": True}):
        assert ask(droid_message() | changes).shape == (10, 8)
    assert shows(seen["exterior_image_1_left"]) and shows(seen["wrist_image_left"], 120)
    assert "--answer-frames" not in caplog.text
    assert len(dial(serve(load(droid)))[1](droid_message())) == 50 and "--answer-frames 10" in caplog.text


def test_the_task_flag_is_for_a_client_that_sends_no_prompt(droid, serve, dial, caplog):
    silent = {key: value for key, value in droid_message().items() if key != "prompt"}
    assert "--task" in dial(serve(load(droid)))[1](silent)
    _, ask = dial(serve(load(droid), task="wipe the table"))
    assert len(ask(droid_message())) == 50 and "wipe the table" not in caplog.text
    assert len(ask(silent)) == 50 and "wipe the table" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"answer_frames": 0},
        {"answer_frames": 10, "execute": 11},
        {"answer_frames": 10, "stepwise": True},
        {"reset_pose": (0, 1)},
        {"reset_pose": (0, -90, 90, 0, 0, 0)},
        {"reset_pose": (np.nan,) * 6},
    ],
)
def test_flags_that_make_no_sense_are_refused(settings, droid):
    with pytest.raises(InputError, match=r"--answer-frames|--reset-pose"):
        build_server(load(droid), "toy", ServeConfig(**settings))


def reader_of(*names):
    return client.CameraReader(Vision(tuple(Camera(name, (32, 32), (16, 16)) for name in names), 1, 4, 0, "small"), {})


def test_an_alias_wins_over_a_nameless_image_and_never_takes_that_of_another_camera():
    images = {"observation/image": scene(32, 32), "observation/wrist_image": scene(32, 32, 60)}
    assert shows(reader_of("obs/eye_in_hand_rgb").read(images, None)[0][0], 60)
    for names in (("wrist", "eye_in_hand"), ("eye_in_hand", "robot0_eye_in_hand")):
        with pytest.raises(InputError, match="needs the camera 'eye_in_hand'"):
            reader_of(*names).read(images, None)
