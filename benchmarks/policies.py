"""Train the example policies as a user would, and score them on seeds that no tuning has used.

python benchmarks/policies.py [pusht] [metaworld] [g1] [pusht_pixels] [metaworld_pixels]

The last two run only if they are named, and the last needs MUJOCO_GL=osmesa or MUJOCO_GL=egl.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measure import ROOT, public_data, python, tokenloom

from tokenloom import load


def score(name, run, trained, *arguments):
    result = tokenloom("rollout", run, "--seed", 200_000, "--json", *arguments).json()
    print(
        f"{name}: trained in {trained.seconds:.0f} s; score {result['score']:.3f} ± {result['score_error']:.3f}, "
        f"success {result['success_rate']:.1%} of {result['episodes']}",
        flush=True,
    )


def pusht(run):
    trained = tokenloom(
        "train", ROOT / "examples/pusht.toml", "--data.path", public_data("robot/pusht.zarr"), "--out", run
    )
    score("PushT", run, trained, "--env", "gym_pusht/PushT-v0", "--episodes", 500)
    torch.set_num_threads(1)
    policy, times = load(run), []
    for state in np.random.default_rng(0).uniform([100, 100, 100, 100, 0], [400, 400, 400, 400, 6], (300, 5)):
        policy.reset(seed=0)
        policy.observe(state)
        start = time.perf_counter()
        policy.act(state)
        times.append(1000 * (time.perf_counter() - start))
    print(f"First action: median {statistics.median(times):.1f} ms, 99th percentile {np.quantile(times, 0.99):.1f} ms")


def metaworld(run):
    python(ROOT / "examples/record_metaworld.py", run.with_name("data"))
    trained = tokenloom("train", ROOT / "examples/metaworld.toml", "--data.path", run.with_name("data"), "--out", run)
    options = '{"env_name": "pick-place-v3", "num_goals": 1}'
    score(
        "Meta-World",
        run,
        trained,
        "--env",
        "Meta-World/MT1",
        "--options",
        options,
        "--max-steps",
        200,
        "--episodes",
        100,
    )


def pusht_pixels(run):
    data, options = public_data("cameras/pusht-images.zarr"), '{"obs_type": "pixels_agent_pos"}'
    for seed in range(3):
        out = run.with_name(f"seed-{seed}")
        trained = tokenloom(
            "train", ROOT / "examples/pusht-pixels.toml", "--data.path", data, "--out", out, "--train.seed", seed
        )
        score(
            f"PushT from pixels, seed {seed}",
            out,
            trained,
            "--env",
            "gym_pusht/PushT-v0",
            "--options",
            options,
            "--episodes",
            500,
        )


def metaworld_pixels(run):
    os.environ["PYTHONPATH"] = str(ROOT / "examples")
    python(ROOT / "examples/record_metaworld.py", data := run.with_name("data"), 300, "--cameras")
    trained = tokenloom("train", ROOT / "examples/metaworld-pixels.toml", "--data.path", data, "--out", run)
    score("Meta-World from pixels", run, trained, "--env", "metaworld_cameras:PickPlace-v0", "--episodes", 100)


def g1(run):
    trained = tokenloom("train", "--data.path", public_data("robot/g1-lerobot-v21"), "--out", run)
    print(f"G1: trained in {trained.seconds:.0f} s;", tokenloom("eval", run, "--json").json()["errors"])


if __name__ == "__main__":
    for name in sys.argv[1:] or ["pusht", "metaworld", "g1"]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Path(scratch, "run"))
