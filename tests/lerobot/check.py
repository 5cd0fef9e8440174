"""Check the LeRobot export and plugin against the real LeRobot.

    pusht     lerobot-eval and our own rollout give a pixel PushT policy the same score. It needs --run.
    arm       lerobot-rollout drives a mock SO-101 with a camera, in sync and in real-time mode.
    dataset   LeRobotDataset reads what examples/record_metaworld.py writes. Without a screen, set MUJOCO_GL.

This checkout and its plugin are installed, as editable packages, in the environment that has LeRobot.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

import numpy as np

import tokenloom

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PLUGIN = ROOT / "plugins/lerobot_policy_tokenloom"
ENVIRONMENT = ROOT / "build/lerobot-env"
LEROBOT = "lerobot[pusht]==0.7.1"

SCORE_TOLERANCE = 0.02
ARM_POLICY = {
    "data.cameras": "all",
    "vision": {"size": [24], "keypoints": 8},
    "robot.tolerance": [0.25],
    "policy": {"horizon": 16, "execute": 8, "history": 1, "vocab_size": 256},
    "model": {"layers": 1, "width": 64, "dropout": 0.0},
    "train": {"steps": 300, "batch_size": 32, "micro_batch_size": 32},
    "validation.every": 0,
}
MAX_STEP = 1.0  # In degrees. It is slower than the demonstrations, so that the limit has work to do.
REAL_TIME = ["--inference.type=rtc", "--inference.queue_threshold=8"]
DRIVES = {
    "sync": ["--inference.type=sync", "--robot.goal=0"],
    "sync, joints reversed": ["--inference.type=sync", "--robot.goal=1", "--robot.reverse=true"],
    "real-time": [*REAL_TIME, "--robot.goal=1"],
    "real-time, default queue, joints reversed": ["--inference.type=rtc", "--robot.goal=0", "--robot.reverse=true"],
    "real-time, one slow plan": [*REAL_TIME, "--robot.goal=0", "--robot.slow_plan=0.15"],
    "real-time, the queue runs dry": [*REAL_TIME, "--robot.goal=1", "--robot.slow_plan=0.4"],
}
# What a drive with one of these flags must log, to show that it met the delay that it is for.
WARNINGS = {"--robot.slow_plan=0.15": "Planning again", "--robot.slow_plan=0.4": "RTC actions exhausted"}
# Each has a flag that must stop lerobot-rollout before the arm is connected, and words of the error.
REFUSALS = {
    "other joint names": ("--robot.prefix=left_", "The policy's action columns are"),
    "another rate": ("--fps=60", "trained at 30 frames a second"),
}


def run(*command, check=True):
    """Run a program without the Hub, and show its output only if it fails."""
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join([str(HERE), str(ROOT / "examples")])}
    result = subprocess.run(
        list(map(str, command)), env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if check and result.returncode:
        sys.exit(f"{result.stdout[-6000:]}\nFailed: {' '.join(result.args)}")
    return result


def lerobot(python, script, *flags, check=True):
    return run(python, "-m", f"lerobot.scripts.lerobot_{script}", *flags, check=check)


def prepare_environment(python):
    """The Python of an environment with LeRobot, this checkout and the plugin. One without LeRobot makes a new one."""
    python = python or shutil.which("python3.12")
    if python is None:
        sys.exit("LeRobot needs Python 3.12, and none was found. Give one with --python, or LEROBOT_PYTHON.")
    if run(python, "-m", "pip", "show", "lerobot", check=False).returncode:
        run(python, "-m", "venv", ENVIRONMENT)
        python = ENVIRONMENT / "bin/python"
    run(python, "-m", "pip", "install", LEROBOT, "--editable", ROOT, "--editable", PLUGIN)
    return python


def check_pusht(python, folder, given):
    tokenloom.export(given.run, folder / "policy", format="lerobot")
    # Both sides run batches of ten episodes, and seed each episode's environment and policy with its number.
    flags = [f"--policy.path={folder / 'policy'}", "--policy.seed=0", "--seed=0", "--env.type=pusht"]
    flags += [f"--eval.n_episodes={given.episodes}", f"--eval.batch_size={min(10, given.episodes)}"]
    lerobot(python, "eval", *flags, "--eval.use_async_envs=false", f"--output_dir={folder / 'eval'}")
    report = json.loads((folder / "eval/eval_info.json").read_text())
    theirs = np.array(report["per_task"][0]["metrics"]["max_rewards"])

    policy, options = tokenloom.load(given.run, device="cpu"), {"obs_type": "pixels_agent_pos"}
    ours = tokenloom.rollout(policy, "gym_pusht/PushT-v0", episodes=given.episodes, options=options)
    same = np.isclose(theirs, ours.scores, atol=1e-4).sum()
    print(f"  lerobot-eval {theirs.mean():.4f}, our rollout {ours.score:.4f}; {same} of {len(theirs)} episodes alike")
    assert abs(theirs.mean() - ours.score) <= SCORE_TOLERANCE


def check_arm(python, folder, given):
    run(python, HERE / "record_arm.py", folder / "data")
    config = tokenloom.TrainConfig(out=str(folder / "run"), workers=1)
    tokenloom.train(config.override(ARM_POLICY | {"data.path": str(folder / "data")}))
    tokenloom.export(folder / "run", folder / "policy", format="lerobot")
    own_limits = {"max_step": [MAX_STEP]}
    (limits,) = tokenloom.load(folder / "run", limits=own_limits).limits.values()

    log = folder / "arm.json"
    flags = [f"--policy.path={folder / 'policy'}", "--policy.seed=0", f"--policy.limits={json.dumps(own_limits)}"]
    flags += ["--robot.discover_packages_path=mock_arm", "--robot.type=mock_arm", f"--robot.log={log}"]
    flags += [f"--robot.calibration_dir={folder / 'calibration'}", "--strategy.type=base", "--duration=4"]
    flags += ["--play_sounds=false", "--return_to_initial_position=false"]
    for name, own_flags in DRIVES.items():
        output = lerobot(python, "rollout", *flags, *own_flags).stdout
        check_motion(name, json.loads(log.read_text()), limits)
        assert all(WARNINGS[flag] in output for flag in own_flags if flag in WARNINGS), output
        log.unlink()
    for name, (flag, words) in REFUSALS.items():
        result = lerobot(python, "rollout", *flags, flag, check=False)
        assert result.returncode and words in result.stdout and not log.exists(), result.stdout
        print(f"  {name}: refused before the arm was connected")


def check_motion(name, log, limits):
    home, goal, pose, commands = (np.array(log[key]) for key in ("home", "goal", "pose", "commands"))
    steps = np.abs(np.diff([home, *commands], axis=0))
    before, after = np.linalg.norm(goal - home), np.linalg.norm(goal - pose)
    print(f"  {name}: from {before:.0f}° to {after:.1f}° off the goal, in steps of up to {steps.max():.3f}°")
    rounding = 1e-4  # LeRobot's actions are float32.
    assert (commands >= np.array(limits["low"]) - rounding).all()
    assert (commands <= np.array(limits["high"]) + rounding).all()
    assert (steps <= np.array(limits["max_step"]) + rounding).all()
    assert after < 0.2 * before


def check_dataset(python, folder, given):
    sys.path.insert(0, str(ROOT / "examples"))
    import record_metaworld as recorder

    kinds = {"states": ([], recorder.demonstrate), "cameras": (["--cameras"], recorder.demonstrate_with_cameras)}
    for name, (flags, demonstrate) in kinds.items():
        run(sys.executable, recorder.__file__, folder / name, 2, *flags)
        run(python, HERE / "read_dataset.py", folder / name, folder / f"{name}.npz")
        read = np.load(folder / f"{name}.npz")
        # The same seeds give the same episodes again, straight from the simulator.
        episodes = list(islice(filter(None, map(demonstrate, count(recorder.FIRST_SEED))), 2))
        lengths = [len(episode["action"]) for episode in episodes]
        assert np.array_equal(read["episode_index"], np.repeat([0, 1], lengths))
        assert set(read["task"]) == {recorder.TASK}
        for key in episodes[0]:
            recorded = np.concatenate([episode[key] for episode in episodes])
            if key in recorder.NAMES:
                assert np.array_equal(read[key], recorded), key
            else:
                error = np.abs(np.moveaxis(read[key], 1, -1) * 255 - recorded).max()
                print(f"  {key}: no pixel is off by more than {error:.0f} of 255")
                assert error < 4, key  # The video is lossless but for the rounding from RGB to YUV.
        print(f"  {name}: {sum(lengths)} frames have the recorded states and actions")


CASES = {"pusht": check_pusht, "arm": check_arm, "dataset": check_dataset}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--python", help="a Python that has LeRobot, or a Python 3.12 to make an environment with")
    parser.add_argument("--run", help="a policy that was trained with examples/pusht-pixels.toml")
    parser.add_argument("--episodes", type=int, default=50, help="of PushT; default: 50")
    given = parser.parse_args()
    cases = given.cases or list(CASES)
    if not set(cases) <= set(CASES):
        parser.error(f"The cases are {', '.join(CASES)}.")
    if "pusht" in cases and not given.run:
        parser.error("The case pusht needs a trained policy: give --run, or RUN to make. Or name the other cases.")
    python = prepare_environment(given.python)
    for name in cases:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](python, Path(folder), given)
    print("All checks passed.")


if __name__ == "__main__":
    main()
