"""Record Meta-World's scripted pick-place expert as a LeRobot v3.0 folder.

    python examples/record_metaworld.py OUT [EPISODES] [--cameras]

Every episode has its own puck position and goal. A rollout from seed 0 meets none of them:

    tokenloom rollout MODEL --env Meta-World/MT1 --options '{"env_name": "pick-place-v3", "num_goals": 1}'

With --cameras, it records the environment of metaworld_cameras.py: two videos, and only the hand as the state.
A policy that sees pixels drifts off the expert's narrow path, so most episodes then add noise to the hand's motion,
and record the expert's clean action as the label (DART, Laskey et al. 2017). The data thus shows how to recover,
and replaying its actions does not reproduce its states. Without a screen, set MUJOCO_GL=osmesa or MUJOCO_GL=egl.
"""

import argparse
import json
import warnings
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from metaworld.policies import SawyerPickPlaceV3Policy

from tokenloom.inference.policy.environments import make_env
from tokenloom.storage.atomic import atomic_write

ENV = "Meta-World/MT1"
OPTIONS = {"env_name": "pick-place-v3", "num_goals": 1}  # An episode needs one goal, and drawing the usual 50 is slow.
TASK = "Pick up the puck and move it to the goal."
FIRST_SEED = 1_000_000
FPS = 80
HOLD = 10  # Frames kept after the first success, which show how to stay at the goal.

CAMERA_ENV = "metaworld_cameras:PickPlace-v0"
NOISE_LEVELS = [0.0, 0.15, 0.25, 0.35]  # Episodes take these standard deviations in turn. A full-speed move is 1.
NOISE_CORRELATION = 0.9  # From one step to the next. Independent noise would average out before the hand had moved.
GRASP_DISTANCE = 0.12  # In metres. The expert cannot recover from a crooked grasp, so the noise is weaker this close.
GRASP_NOISE = 0.25  # The share of the noise that remains there.

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
PIXEL_FORMAT = "yuv444p"  # Colour at full resolution, since the puck and the goal marker are only a few pixels wide.
# A crf of 0 loses only the rounding from RGB to YUV, so training sees what a rollout sees. LeRobot also makes every
# second frame a keyframe, for fast seeking.
ENCODER_OPTIONS = {"crf": 0, "g": 2, "preset": "veryfast"}

POSE = ["x", "y", "z", "qx", "qy", "qz", "qw"]
# Meta-World has room for a second object, which is all zeros in this task.
SCENE = ["hand_x", "hand_y", "hand_z", "opening", *(f"{name}_{axis}" for name in ("puck", "unused") for axis in POSE)]
NAMES = {
    "observation.state": [*SCENE, *(f"previous_{name}" for name in SCENE), "goal_x", "goal_y", "goal_z"],
    "action": ["delta_x", "delta_y", "delta_z", "gripper"],
}


def demonstrate(seed):
    """The states and actions of one episode, or None if the expert fails."""
    expert, states, actions, end = SawyerPickPlaceV3Policy(), [], [], None
    with make_env(ENV, seed, OPTIONS) as env:
        state, _ = env.reset(seed=seed)
        truncated = False
        while not truncated and len(actions) != end:
            states.append(state)
            actions.append(np.clip(expert.get_action(state), -1, 1))
            state, _, _, truncated, info = env.step(actions[-1])
            if info["success"] and end is None:
                end = len(actions) + HOLD
    return {"observation.state": np.float32(states), "action": np.float32(actions)} if end else None


def hand_noise(seed):
    """Endless (4,) offsets to an episode's actions: a first-order autoregressive process that spares the gripper."""
    random = np.random.default_rng(seed)
    deviation = NOISE_LEVELS[seed % len(NOISE_LEVELS)] * np.array([1, 1, 1, 0])
    noise = random.normal(0, deviation)
    while True:
        yield noise
        noise = NOISE_CORRELATION * noise + np.sqrt(1 - NOISE_CORRELATION**2) * random.normal(0, deviation)


def is_grasping(state):
    """Whether the hand is close to a puck that is still on the table."""
    hand, puck = state[:3], state[4:7]
    return np.linalg.norm(hand - puck) < GRASP_DISTANCE and puck[2] < 0.04


def demonstrate_with_cameras(seed):
    """The hand's states, the clean actions and each camera's frames of one noisy episode, or None if it fails."""
    expert, noise = SawyerPickPlaceV3Policy(), hand_noise(seed)
    observations, actions, end = [], [], None
    with make_env(CAMERA_ENV, seed, {"terminate_on_success": False}) as env:
        observation, _ = env.reset(seed=seed)
        truncated = False
        while not truncated and len(actions) != end:
            state = env.unwrapped.full_state
            observations.append(observation)
            actions.append(np.clip(expert.get_action(state), -1, 1))
            offset = next(noise) * (GRASP_NOISE if is_grasping(state) else 1)
            observation, _, _, truncated, info = env.step(np.clip(actions[-1] + offset, -1, 1))
            if info["success"] and end is None:
                end = len(actions) + HOLD
    if end is None:
        return None
    episode = {"observation.state": np.float32([each["agent_pos"] for each in observations])}
    episode["action"] = np.float32(actions)
    for camera in observation["pixels"]:
        episode[f"observation.images.{camera}"] = np.stack([each["pixels"][camera] for each in observations])
    return episode


class Video:
    """One camera's MP4 file, which holds all episodes end to end, and the statistics of its pixels."""

    def __init__(self, path, shape):
        path.parent.mkdir(parents=True)
        self.shape = shape
        self.frames = 0
        self.histograms = np.zeros((3, 256), np.int64)  # How often each channel took each value.
        self.container = av.open(str(path.absolute()), "w")
        options = {name: str(value) for name, value in ENCODER_OPTIONS.items()}
        self.stream = self.container.add_stream("libx264", FPS, options)
        self.stream.height, self.stream.width = shape[:2]
        self.stream.pix_fmt = PIXEL_FORMAT

    def extend(self, frames):
        """Encode (T, H, W, 3) RGB frames."""
        for frame in frames:
            self.container.mux(self.stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        self.frames += len(frames)
        for channel, histogram in enumerate(self.histograms):
            histogram += np.bincount(frames[..., channel].ravel(), minlength=256)

    def close(self):
        self.container.mux(self.stream.encode())  # Flush the frames that the encoder still holds.
        self.container.close()

    def feature(self):
        """The camera's entry in info.json."""
        height, width, channels = self.shape
        video = {"height": height, "width": width, "codec": "h264", "pix_fmt": PIXEL_FORMAT, "fps": FPS}
        video |= {"channels": channels, **ENCODER_OPTIONS}
        info = {f"video.{name}": value for name, value in video.items()} | {"has_audio": False, "is_depth_map": False}
        return {"dtype": "video", "shape": self.shape, "names": ["height", "width", "channels"], "info": info}

    def stats(self):
        """The camera's entry in stats.json. LeRobot keeps each statistic as (3, 1, 1) numbers between 0 and 1."""
        levels = np.arange(256) / 255
        shares = self.histograms / self.histograms.sum(axis=1, keepdims=True)
        mean = shares @ levels
        stats = {
            "min": [levels[share > 0].min() for share in shares],
            "max": [levels[share > 0].max() for share in shares],
            "mean": mean,
            "std": np.sqrt(shares @ levels**2 - mean**2),
        }
        for percent in (1, 10, 50, 90, 99):
            stats[f"q{percent:02d}"] = [levels[np.searchsorted(share.cumsum(), percent / 100)] for share in shares]
        nested = {name: np.reshape(values, (3, 1, 1)).tolist() for name, values in stats.items()}
        return nested | {"count": [self.frames]}


def write_videos(root, demonstrations):
    """Encode each episode's frames as it arrives. Return the episodes without their frames, and the videos by key."""
    episodes, videos = [], {}
    with ExitStack() as stack:
        for episode in demonstrations:
            for key in [key for key in episode if key not in NAMES]:
                if key not in videos:
                    path = root / VIDEO_PATH.format(video_key=key, chunk_index=0, file_index=0)
                    videos[key] = Video(path, episode[key].shape[1:])
                    stack.callback(videos[key].close)
                videos[key].extend(episode.pop(key))
            episodes.append(episode)
    return episodes, videos


def write_lerobot(root, demonstrations):
    def write(name, table):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name)

    episodes, videos = write_videos(root, demonstrations)
    lengths = [len(episode["action"]) for episode in episodes]
    frames = np.concatenate([np.arange(length) for length in lengths])
    columns = {key: np.concatenate([episode[key] for episode in episodes]) for key in NAMES} | {
        "timestamp": np.float32(frames / FPS),
        "frame_index": frames,
        "episode_index": np.repeat(np.arange(len(episodes)), lengths),
        "index": np.arange(len(frames)),
        "task_index": np.zeros_like(frames),
    }
    arrays = {
        key: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if key in NAMES else values
        for key, values in columns.items()
    }
    write("data/chunk-000/file-000.parquet", pa.table(arrays))

    places = {f"{folder}/{part}_index": 0 for folder in ("data", "meta/episodes") for part in ("chunk", "file")}
    rows = [
        {"episode_index": index, "tasks": [TASK], "length": length, **places}
        | {"dataset_from_index": end - length, "dataset_to_index": end}
        for index, (length, end) in enumerate(zip(lengths, np.cumsum(lengths).tolist(), strict=True))
    ]
    for row in rows:
        place = {"chunk_index": 0, "file_index": 0}
        place |= {"from_timestamp": row["dataset_from_index"] / FPS, "to_timestamp": row["dataset_to_index"] / FPS}
        row |= {f"videos/{key}/{name}": value for key in videos for name, value in place.items()}
    write("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))

    # LeRobot reads this table with pandas, and expects the text to be its index.
    fields = [
        {"name": "task_index", "field_name": "task_index", "pandas_type": "int64", "numpy_type": "int64"},
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"},
    ]
    pandas = {"index_columns": ["task"], "columns": [field | {"metadata": None} for field in fields]}
    write("meta/tasks.parquet", pa.table({"task_index": [0], "task": [TASK]}, metadata={"pandas": json.dumps(pandas)}))

    matrices = {key: values.reshape(len(frames), -1) for key, values in columns.items()}
    stats = {
        key: {name: getattr(np.float64(values), name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
        | {"count": [len(frames)]}
        for key, values in matrices.items()
    }
    # With cameras, the state is the hand alone, which is the first columns of the full state.
    names = {key: NAMES[key][: matrices[key].shape[1]] for key in NAMES}
    features = {
        key: {"dtype": values.dtype.name, "shape": values.shape[1:], "names": names.get(key)}
        for key, values in matrices.items()
    }
    for key, video in videos.items():
        features[key] = video.feature()
        stats[key] = video.stats()
    info = {
        "codebase_version": "v3.0",
        "robot_type": "sawyer",
        "total_episodes": len(episodes),
        "total_frames": len(frames),
        "total_tasks": 1,
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "fps": FPS,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": VIDEO_PATH if videos else None,
        "features": features,
    }
    for name, content in {"info": info, "stats": stats}.items():
        (root / f"meta/{name}.json").write_text(json.dumps(content, indent=4) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    parser.add_argument("episodes", type=int, nargs="?", default=100, help="default: 100")
    parser.add_argument("--cameras", action="store_true", help="record videos, and only the hand as the state")
    given = parser.parse_args()
    if given.out.exists():
        parser.error(f"{given.out} exists. Delete it, or choose another folder.")
    if given.episodes < 1:
        parser.error("Record at least one episode.")
    warnings.filterwarnings("ignore", "Constant.s. may be too high")  # The expert's warning that it gets clipped.
    attempts = map(demonstrate_with_cameras if given.cameras else demonstrate, count(FIRST_SEED))
    with atomic_write(given.out) as folder:
        write_lerobot(folder, islice(filter(None, attempts), given.episodes))
    print(f"Recorded {given.episodes} episodes in {given.out}.")


if __name__ == "__main__":
    main()
