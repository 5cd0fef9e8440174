"""Real-time chunks: what an inference delay costs in PushT, and whether asynchronous planning keeps up at 30 Hz.

python benchmarks/real_time.py delay RUN [none] [prefixes] [no-prefixes]      RUN is a run of examples/pusht-pixels.toml
python benchmarks/real_time.py deadlines
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from cameras import CAMERA, G1
from measure import public_data

from tokenloom import AsyncPolicy, TrainConfig, load, rollout, train
from tokenloom.actions import read_episodes

RATE, FRAMES = 30, 2000
WRIST = "observation.images.wrist"
DELAYS = {"none": {}, "prefixes": {"delay": 3}, "no-prefixes": {"delay": 3, "prefixes": False}}


def delay(run, *names):
    options = {"episodes": 500, "seed": 200_000, "options": {"obs_type": "pixels_agent_pos"}}
    for name in names or DELAYS:
        policy = load(run)
        result = rollout(policy, "gym_pusht/PushT-v0", **options, **DELAYS[name])
        print(
            f"{name}: score {result.score:.3f} ± {result.score_error:.3f}, success {result.success_rate:.1%}; "
            f"{dict(policy.interventions)}",
            flush=True,
        )


def with_two_cameras(root):
    """The G1's episodes, in which a copy of its camera stands in for a second one."""
    shutil.copytree(public_data(G1), root)
    shutil.copytree(root / f"videos/chunk-000/{CAMERA}", root / f"videos/chunk-000/{WRIST}")
    info = json.loads((root / "meta/info.json").read_text())
    info["features"][WRIST] = info["features"][CAMERA]
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def drive(actor, episode):
    """The seconds after its tick at which each action was ready. The arm follows its commands with a lag."""
    frames, state, latencies = episode.images(CAMERA), episode.states[0].copy(), []
    actor.reset(seed=0)
    for number in range(-1, FRAMES):
        frame = frames[number % len(frames)]
        action = actor.act({"state": state, "images": {CAMERA: frame, WRIST: frame.copy()}})
        if number < 0:  # The arm stands still until the first chunk is there, and the clock starts then.
            tick = time.perf_counter()
        else:
            latencies.append(time.perf_counter() - tick)
        state = state + (action - state) / 4
        tick = max(tick + 1 / RATE, time.perf_counter())  # A loop that has missed a tick does not catch up.
        time.sleep(max(0, tick - time.perf_counter()))
    return np.array(latencies)


def deadlines():
    with tempfile.TemporaryDirectory() as scratch:
        data, run = with_two_cameras(Path(scratch, "data")), Path(scratch, "run")
        train(TrainConfig().override({"data.path": data, "data.cameras": "all", "train.steps": 200, "out": run}))
        episode, runner = next(read_episodes(data)), AsyncPolicy(load(run))
        for name, actor in {f"Asynchronous, {runner.delay} frames of delay": runner, "Synchronous": load(run)}.items():
            latencies = drive(actor, episode)
            print(
                f"{name}: {(latencies > 1 / RATE).sum()} of {FRAMES:,} deadlines missed; an action takes "
                f"{1000 * np.median(latencies):.1f} ms at the median, and {1000 * latencies.max():.1f} ms at most",
                flush=True,
            )
        print(f"{runner.late} chunks were late.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](*sys.argv[2:])
