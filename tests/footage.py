"""Writers of small camera data sets in each format. Every frame has its number painted in."""

import io
import json
from fractions import Fraction

import numpy as np

CAMERA = "observation.images.top"
SIZE = (32, 48)
_BITS = 12


def painted(numbers, size=SIZE):
    """Frames whose top half shows their number in 12 black or white stripes, over a red bottom half."""
    numbers = np.asarray(numbers)
    height, width = size
    frames = np.zeros((len(numbers), height, width, 3), np.uint8)
    bits = numbers[:, None] >> (np.arange(width) * _BITS // width) & 1
    frames[:, : height // 2] = 255 * bits[:, None, :, None]
    frames[:, height // 2 :] = (220, 40, 20)
    return frames


def numbers_in(frames):
    """The numbers that `painted` put in frames. They survive lossy compression."""
    numbers = []
    for frame in frames:
        height, width, _ = frame.shape
        stripes = frame[height // 8, ((np.arange(_BITS) + 0.5) * width / _BITS).astype(int), 1] > 127
        numbers.append(int(stripes @ (1 << np.arange(_BITS))))
    return numbers


def motion(rows, seed=0):
    """A smooth random walk of shape (rows, 2), to serve as actions or states."""
    return np.random.default_rng(seed).normal(0, 0.05, (rows, 2)).cumsum(0)


def encoded(frame, kind="PNG"):
    from PIL import Image

    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, kind, quality=95)
    return stream.getvalue()


def write_video(path, frames, rate=10, *, codec="libx264", pixels="yuv420p", options=None, muxing=None):
    """Write RGB frames as a video. By default it has B-frames, and a keyframe every 12 frames."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    if options is None and codec == "libx264":
        options = {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0", "crf": "12", "preset": "veryfast"}
    with av.open(str(path), "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=Fraction(rate).limit_denominator(1001), options=options or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.thread_count = pixels, 1
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def image_cells(frames, kind):
    """The cells of a Parquet column of frames. `kind` is "struct", "jpeg" or "lists"."""
    if kind == "struct":
        return [{"bytes": encoded(frame), "path": f"frame_{n:06d}.png"} for n, frame in enumerate(frames)]
    return [encoded(frame, "JPEG") if kind == "jpeg" else frame.tolist() for frame in frames]


def write_lerobot(root, lengths=(14, 9, 20), version="v3.0", *, kind="video", rate=10, cameras=(CAMERA,), size=SIZE):
    """Write a LeRobot data set at 10 fps, and return the numbers painted in each episode's frames.

    The frames of a camera count on through the episodes, from 1000 times the camera's position. `kind` is "video" or
    a kind of `image_cells`, and `rate` is that of the videos.
    """
    import pyarrow
    import pyarrow.parquet

    def write_table(name, rows):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / name)

    counts = [int(np.ceil(length * rate / 10)) for length in lengths]
    starts = np.cumsum([0, *counts]).tolist()
    tables, listed = [], []
    for episode, length in enumerate(lengths):
        actions, states = motion(length, episode), motion(length, 1000 + episode)
        rows = [
            {"action": actions[n].tolist(), "observation.state": states[n].tolist(), "timestamp": n / 10}
            | {"frame_index": n, "episode_index": episode, "task_index": 0}
            for n in range(length)
        ]
        entry = {"episode_index": episode, "tasks": ["reach"], "length": length}
        for position, camera in enumerate(cameras):
            frames = painted(1000 * position + np.arange(*starts[episode : episode + 2]), size)
            if kind != "video":
                rows = [row | {camera: cell} for row, cell in zip(rows, image_cells(frames, kind), strict=True)]
            elif version != "v3.0":
                write_video(root / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4", frames, rate)
            else:
                place = {"chunk_index": 0, "file_index": 0}
                place |= {"from_timestamp": starts[episode] / rate, "to_timestamp": starts[episode + 1] / rate}
                entry |= {f"videos/{camera}/{name}": value for name, value in place.items()}
        tables.append(rows)
        listed.append(entry)

    (root / "meta").mkdir(parents=True, exist_ok=True)
    if version == "v3.0":
        write_table("data/chunk-000/file-000.parquet", [row for rows in tables for row in rows])
        write_table("meta/episodes/chunk-000/file-000.parquet", listed)
        write_table("meta/tasks.parquet", [{"task_index": 0, "task": "reach"}])
        if kind == "video":
            for position, camera in enumerate(cameras):
                frames = painted(1000 * position + np.arange(starts[-1]), size)
                write_video(root / f"videos/{camera}/chunk-000/file-000.mp4", frames, rate)
    else:
        for episode, rows in enumerate(tables):
            write_table(f"data/chunk-000/episode_{episode:06d}.parquet", rows)
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in listed))
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "reach"}\n')
    features = {key: {"dtype": "float32", "shape": [2]} for key in ("action", "observation.state")}
    features |= {key: {"dtype": "int64", "shape": [1]} for key in ("frame_index", "episode_index", "task_index")}
    features["timestamp"] = {"dtype": "float32", "shape": [1]}
    features |= {camera: {"dtype": "video" if kind == "video" else "image", "shape": [*size, 3]} for camera in cameras}
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": version, "fps": 10, "features": features}))
    return [list(range(start, start + count)) for start, count in zip(starts, counts, strict=False)]


def write_aloha(path, frames, kind="raw", *, key="observations/images/cam_high", rows=None):
    """Write one episode as ALOHA does. `kind` is "raw", or "padded" or "variable" for JPEG bytes."""
    import h5py

    with h5py.File(path, "w") as file:
        file["action"] = motion(rows or len(frames))
        file["observations/qpos"] = motion(rows or len(frames), 1)
        if kind == "raw":
            file[key] = frames
            return path
        images = [np.frombuffer(encoded(frame, "JPEG"), np.uint8) for frame in frames]
        if kind == "padded":
            file[key] = [np.pad(image, (0, max(map(len, images)) + 9 - len(image))) for image in images]
        else:
            dataset = file.create_dataset(key, (len(images),), h5py.vlen_dtype(np.uint8))
            for number, image in enumerate(images):
                dataset[number] = image
    return path


def write_robomimic(path, lengths=(6, 8), *, libero=False):
    """Write demos with the camera `obs/agentview_rgb`. The frames of demo N count from 100 N."""
    import h5py

    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        if libero:
            data.attrs["bddl_file_name"] = "task.bddl"
        for number, length in enumerate(lengths):
            demo = data.create_group(f"demo_{number}")
            demo["actions"] = motion(length, number)
            demo["obs/ee_states"], demo["obs/gripper_states"] = motion(length, 1), motion(length, 2)
            demo["obs/agentview_rgb"] = painted(100 * number + np.arange(length))
    return path


def write_arrays(path, frames, lengths):
    """Write episodes end to end with the camera `img`: as .zarr, .zarr.zip, .npz, or else a folder of .npy files."""
    arrays = {"action": motion(len(frames)), "state": motion(len(frames), 1), "img": frames}
    arrays["episode_ends"] = np.cumsum(lengths)
    if ".zarr" in path.suffixes:
        import zarr

        with zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else zarr.storage.LocalStore(path) as store:
            root = zarr.group(store)
            groups = {name: root.create_group(name) for name in ("data", "meta")}
            for key, array in arrays.items():
                group = groups["meta" if key == "episode_ends" else "data"]
                group.create_array(key, data=array, chunks=(7 if key == "img" else len(array), *array.shape[1:]))
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        path.mkdir()
        for key, array in arrays.items():
            np.save(path / f"{key}.npy", array)
    return path


def write_json_episode(root, rows=13, count=5, rate=5, cameras=1, **more):
    """Write an episode that names its videos, as DROID's conversions do, and return the JSON file."""
    names = [f"videos/train/7/{camera}.mp4" for camera in range(cameras)]
    for camera, name in enumerate(names):
        write_video(root / name, painted(1000 * camera + np.arange(count)), rate)
    path = root / "annotation/train/7.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    episode = {"action": motion(rows).tolist(), "videos": [{"video_path": name} for name in names]}
    path.write_text(json.dumps(episode | more))
    return path
