"""The speed of cameras: building the frame cache, loading a batch, and the first action from a 640x480 frame.

python benchmarks/cameras.py [cache] [loading] [acting]
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import av
import numpy as np
import pyarrow.parquet as pq
from measure import ROOT, public_data, python

from tokenloom.core.resources import count_cores

ROUNDS = 9
CAMERA = "observation.images.cam_high"
G1 = "cameras/g1-video-v21"


def repeat_g1(root, copies, codec=None):
    """The G1's three episodes of 640x480 AV1, `copies` times over. With `codec`, they are encoded again."""
    shutil.copytree(public_data(G1) / "meta", root / "meta", ignore=shutil.ignore_patterns("episodes*"))
    data, videos = root / "data/chunk-000", root / f"videos/chunk-000/{CAMERA}"
    data.mkdir(parents=True)
    videos.mkdir(parents=True)
    for number, video in enumerate(sorted(public_data(G1).glob("videos/*/*/*.mp4"))):
        first = videos / f"episode_{number:06d}.mp4"
        if codec:
            transcode(video, first, codec)
        else:
            shutil.copyfile(video, first)
        for copy in range(number, 3 * copies, 3):
            shutil.copyfile(
                public_data(G1) / f"data/chunk-000/{video.stem}.parquet", data / f"episode_{copy:06d}.parquet"
            )
            if copy != number:
                (videos / f"episode_{copy:06d}.mp4").hardlink_to(first)
    info = json.loads((root / "meta/info.json").read_text())
    frames = sum(pq.read_metadata(path).num_rows for path in data.iterdir())
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 3 * copies, "total_frames": frames}))
    return root


def transcode(source, target, codec):
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream(codec, rate=30, width=640, height=480, options={"preset": "fast"})
        for frame in old.decode(video=0):
            new.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24"), "rgb24")))
        new.mux(stream.encode())


def decode_with_av(root):
    """av alone, at its best: a video for each core, decoded and converted to RGB. The frames are thrown away."""

    def decode(path):
        with av.open(path) as video:
            video.streams.video[0].codec_context.thread_count = 1
            convert = av.video.reformatter.VideoReformatter().reformat
            return sum(
                1 for frame in video.decode(video=0) if convert(frame, format="rgb24", threads=1).to_ndarray().size
            )

    start = time.perf_counter()
    with ThreadPoolExecutor(count_cores()) as pool:
        frames = sum(pool.map(decode, sorted(Path(root).glob("videos/*/*/*.mp4"))))
    print(json.dumps({"frames": frames, "seconds": time.perf_counter() - start}))


def build_cache(root):
    """All that cameras add to a first launch: checking each video, then decoding, resizing, hashing and writing."""
    from tokenloom.actions import read_episodes
    from tokenloom.data.robot.cameras.cache import Track, fill_cache
    from tokenloom.data.robot.cameras.choice import probe_cameras
    from tokenloom.data.robot.cameras.clips import Outline, clips_of
    from tokenloom.robot.vision.config import VisionConfig
    from tokenloom.robot.vision.fit import fit_vision
    from tokenloom.robot.vision.resize import resize
    from tokenloom.sources.io.notes import Notes

    episodes = list(map(Outline.of, read_episodes(root)))
    resize(np.zeros((2, 2, 3), np.uint8), 1, 1)  # Starting numba is not timed, as a policy's launch does that anyway.
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        (camera,) = fit_vision(VisionConfig(), probe_cameras(episodes, [CAMERA], False, Notes()), None).cameras
        fill_cache(Path(scratch), [Track(camera, clips_of(episodes, CAMERA))], sampled=False)
        seconds = time.perf_counter() - start
    print(json.dumps({"frames": sum(episode.count for episode in episodes), "seconds": seconds}))


def in_fresh_process(function, root):
    finished = python(__file__, "--worker", function.__name__, root)
    return finished.json() | {"mb": finished.peak_mb}


def cache(scratch):
    for name, codec in (("AV1", None), ("H.264", "libx264")):
        root = repeat_g1(scratch / name, 4, codec)
        rounds = [[in_fresh_process(side, root) for side in (build_cache, decode_with_av)] for _ in range(ROUNDS)]
        ours, theirs = (
            statistics.median(each["frames"] / each["seconds"] for each in side) for side in zip(*rounds, strict=True)
        )
        low, median, high = np.quantile([b["seconds"] / a["seconds"] for a, b in rounds], [0, 0.5, 1])
        print(
            f"{name}: {ours:,.0f} frames/s, av {theirs:,.0f}; {median:.0%} of its speed ({low:.0%} to {high:.0%})",
            flush=True,
        )
    small = in_fresh_process(build_cache, scratch / "H.264")
    large = in_fresh_process(build_cache, repeat_g1(scratch / "large", 40, "libx264"))
    print(
        f"{large['frames']:,} frames take {large['seconds'] / small['seconds']:.1f} times as long as "
        f"{small['frames']:,}, in {large['mb']:.0f} MB against {small['mb']:.0f} MB"
    )


def loading(scratch):
    import torch

    from tokenloom import TrainConfig
    from tokenloom.distributed.collectives import Collectives
    from tokenloom.storage.run_folder import RunFolder
    from tokenloom.tasks.base import Overrides
    from tokenloom.trainer.loop import train_step
    from tokenloom.trainer.precision import kernel_settings
    from tokenloom.trainer.setup.prepare import prepare_run
    from tokenloom.trainer.state import WorkerState

    pusht = TrainConfig.from_toml(ROOT / "examples/pusht-pixels.toml")
    configs = {
        "PushT example": pusht.override({"data.path": public_data("cameras/pusht-images.zarr")}),
        "G1, no settings": TrainConfig().override({"data.path": public_data(G1), "data.cameras": "all"}),
    }
    for name, config in configs.items():
        (folder := scratch / name).mkdir()
        run, device, loads, steps = prepare_run(config, RunFolder(folder), Overrides()), torch.device("cpu"), [], []
        with kernel_settings(run.config, device):
            state = WorkerState(run, Overrides(), Collectives(), device, Event())
            for step in range(60):
                start = time.perf_counter()
                batches = state.context.batches[step]
                loads.append(time.perf_counter() - start)
                train_step(state, batches)
                steps.append(time.perf_counter() - start)
        share = np.median(np.divide(loads, steps))
        print(f"{name}: loading takes {share:.1%} of a step of {1000 * np.median(steps):.0f} ms", flush=True)


def first_actions(policy, observations):
    times = []
    for seed, observation in enumerate(observations):
        policy.reset(seed=seed)
        start = time.perf_counter()
        policy.act(observation)
        times.append(1000 * (time.perf_counter() - start))
    return f"median {np.median(times):.1f} ms, 99th percentile {np.quantile(times[5:], 0.99):.1f} ms"


def acting(scratch):
    import torch

    from tokenloom import TrainConfig, load, train
    from tokenloom.actions import read_episodes

    torch.set_num_threads(1)
    train(
        TrainConfig().override(
            {"data.path": public_data(G1), "data.cameras": "all", "train.steps": 200, "out": scratch / "run"}
        )
    )
    episode, policy = next(read_episodes(public_data(G1))), load(scratch / "run")
    frames = episode.images(CAMERA)
    forms = {"uint8, channels last": lambda frame: frame, "floats, channels first": as_lerobot}
    for name, form in forms.items():
        observations = ({"state": s, "images": {CAMERA: form(f)}} for s, f in zip(episode.states, frames, strict=True))
        print(f"G1, no settings, {name}: {first_actions(policy, observations)}")


def as_lerobot(frame):
    return np.ascontiguousarray(frame.transpose(2, 0, 1), np.float32) / 255


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        sys.exit(globals()[sys.argv[2]](sys.argv[3]))
    for name in sys.argv[1:] or ["cache", "loading", "acting"]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Path(scratch))
