"""Train, stop and resume the cases. Each job leaves its run in `run/` of its own folder."""

import os
import shutil

import own_parts
from cases import CASES
from command import run_command
from compare import last_checkpoint
from jobs import Job
from results import write_results

from tokenloom import TrainConfig, train

MACHINE = {"workers": 1, "device": "cpu"}


def enter_inputs(folders):
    """Both sides read the same input files, so the paths that their runs store are the same."""
    os.chdir(Job("inputs", "cases").folder(folders.cache))


def launch(case, run, changes=None):
    config = TrainConfig().override(MACHINE | {"out": str(run)} | case.settings | (changes or {}))
    parts = getattr(own_parts, case.parts)() if case.parts else {}
    train(config, **parts)


def train_unbroken(name, folders):
    enter_inputs(folders)
    launch(CASES[name], folders.out / "run")
    write_results(CASES[name], folders.out)


def train_as_released(name, folders):
    """Train from scratch, with the release's value for each default that has changed since."""
    enter_inputs(folders)
    released = TrainConfig.from_toml(Job("reference", name).folder(folders.cache) / "run/config.toml")
    changes = {"data.add_bos": False, "data.split_files": False, "data.file_order": "name", "data.trim_idle": False}
    changes |= {"train.recipe": "classic", "train.kernels": "onednn"}
    if released.data.kind == "robot":
        changes |= {"policy.smooth": False, "policy.temperature": released.policy.temperature}
    if released.init:
        changes["optimizer.lr"] = released.optimizer.lr
    launch(CASES[name], folders.out / "run", changes)
    write_results(CASES[name], folders.out)


def train_halfway(name, folders):
    enter_inputs(folders)
    steps = last_step(Job("reference", name).folder(folders.cache) / "run")
    launch(CASES[name], folders.out / "run", CASES[name].first_launch or {"stop_at": steps // 2})
    assert 0 < last_step(folders.out / "run") < steps, "The run did not stop partway."


def resume(name, folders):
    """Resume with the settings that the run was started with."""
    finish_stopped_run(name, folders, lambda run: launch(CASES[name], run))


def resume_by_command(name, folders):
    """Resume with nothing but the run's folder."""
    finish_stopped_run(name, folders, lambda run: run_command("train", "--out", run, "--workers", 1))


def finish_stopped_run(name, folders, finish):
    enter_inputs(folders)
    case, run = CASES[name], folders.out / "run"
    shutil.copytree(Job("stopped", name).folder(folders.cache) / "run", run)
    store, first_line = store_stamps(run), first_metrics_line(run)
    finish(run)
    # The line holds a measured speed, which would change if the run had started again from step 0.
    assert first_metrics_line(run) == first_line, "The run started again instead of resuming."
    if case.reuses_store:
        assert store_stamps(run) == store, "The release's token store was rewritten instead of reused."
    write_results(case, folders.out)


def last_step(run):
    return int(last_checkpoint(run).name.removeprefix("step-"))


def first_metrics_line(run):
    return (run / "metrics.jsonl").read_bytes().splitlines()[0]


def store_stamps(run):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in run.glob("data/*")}
