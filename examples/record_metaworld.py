"""Record Meta-World's scripted pick-place expert as a LeRobot v3.0 folder.

    python examples/record_metaworld.py OUT [EPISODES]

Every episode has its own puck position and goal. A rollout from seed 0 meets none of them:

    tokenloom rollout MODEL --env Meta-World/MT1 --options '{"env_name": "pick-place-v3", "num_goals": 1}'
"""

import argparse
import json
import warnings
from itertools import count, islice
from pathlib import Path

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


def write_lerobot(root, episodes):
    def write(name, table):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name)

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
        "video_path": None,
        "features": {
            key: {"dtype": values.dtype.name, "shape": values.shape[1:], "names": NAMES.get(key)}
            for key, values in matrices.items()
        },
    }
    for name, content in {"info": info, "stats": stats}.items():
        (root / f"meta/{name}.json").write_text(json.dumps(content, indent=4) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    parser.add_argument("episodes", type=int, nargs="?", default=100, help="default: 100")
    given = parser.parse_args()
    if given.out.exists():
        parser.error(f"{given.out} exists. Delete it, or choose another folder.")
    if given.episodes < 1:
        parser.error("Record at least one episode.")
    warnings.filterwarnings("ignore", "Constant.s. may be too high")  # The expert's warning that it gets clipped.
    episodes = list(islice(filter(None, map(demonstrate, count(FIRST_SEED))), given.episodes))
    with atomic_write(given.out) as folder:
        write_lerobot(folder, episodes)
    print(f"Recorded {len(episodes)} episodes in {given.out}.")


if __name__ == "__main__":
    main()
