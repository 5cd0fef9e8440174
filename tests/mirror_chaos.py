"""The chaos test of a mirrored run: its folder is deleted, and its mirror is cut off. Run it through chaos.py."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import time

import psutil
from helpers import flags, outcome, saved_steps, sentences, write_jsonl
from mirrors import Disk, leftovers, mirrored_steps, s3_bucket
from processes import alive, family, kill, steps_logged, wait_until

from tokenloom import find_checkpoint
from tokenloom.cli.main import run as tokenloom
from tokenloom.storage.run_folder import read_log
from tokenloom.trainer import loop

FAULTS_PER_RUN = 20
FAULTS = [
    *["cut, then lose the folder"] * 3,
    *["cut, and train on"] * 2,
    "lose the folder",
    "kill",
    "SIGTERM, then lose the folder",
    "kill in the download",
    "launch in an outage",
]
SETTINGS = {
    "train.steps": 160,
    "validation.every": 20,
    "checkpoint.every": 2,
    "checkpoint.keep": 2,
    "tokenizer.kind": "bpe",
}


def _trainer(log, arguments, environment, step_seconds):
    """Run the command. Its steps are slowed, so that they last through an outage without using the processor."""
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    train_step = loop.train_step

    def slow_step(*arguments):
        print("A step begins.", flush=True)
        time.sleep(step_seconds)
        return train_step(*arguments)

    loop.train_step = slow_step
    os._exit(tokenloom(arguments))


@contextlib.contextmanager
def started(log, arguments, step_seconds=0.0):
    """A trainer, forked from a process that has imported PyTorch, which saves most of the test's time."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["mirror_chaos", "s3fs", "torch._dynamo", "tokenloom.cli.commands.train"])
    log.write_text("")
    child = forks.Process(target=_trainer, args=(log, list(map(str, arguments)), dict(os.environ), step_seconds))
    child.start()
    process = psutil.Process(child.pid)
    try:
        yield process, child
    finally:
        kill(family(process))
        child.join()


def run_to_end(log, arguments, status=0):
    with started(log, arguments) as (_, child):
        child.join(600)
    assert child.exitcode == status, log.read_text()


class Trial:
    """One run and its faults. `evidence` counts what they were seen to do."""

    def __init__(self, run, command, place, rng, evidence):
        self.run, self.log, self.url = run, run.with_suffix(".log"), f"{place.url}/{run.name}"
        self.command, self.place, self.rng, self.evidence = command, place, rng, evidence
        self.mirrored = 0

    def arguments(self):
        """The first command again, or the mirror alone."""
        is_bare = self.mirrored and self.rng.random() < 0.5
        command = ["train", "--out", self.run, "--workers", 1, "--device", "cpu"] if is_bare else self.command
        return [*command, "--checkpoint.mirror", self.url]

    def lose_folder(self):
        if self.run.exists():
            shutil.rmtree(self.run)
            self.evidence["folders deleted"] += 1

    def inflict(self, fault):
        """Returns whether the fault happened. It cannot once the run is finished."""
        if fault == "launch in an outage":
            happened = self.launch_in_outage()
        elif fault == "kill in the download":
            happened = self.kill_in_download()
        else:
            happened = self.interrupt(fault)
        self.place.mend()
        step = max(mirrored_steps(self.url), default=0)
        assert step >= self.mirrored, f"The mirror went back from step {self.mirrored} to {step}."
        self.mirrored = step
        return happened

    def launch_in_outage(self):
        self.lose_folder()
        self.place.cut()
        run_to_end(self.log, self.arguments(), status=1)
        assert "nothing was started" in self.log.read_text() and not steps_logged(self.run)
        return True

    def kill_in_download(self):
        self.lose_folder()
        with started(self.log, self.arguments(), 0.2) as (process, _):
            self.when(
                process, lambda: (self.run / "checkpoints/.download/checkpoints").exists() or saved_steps(self.run)
            )
            time.sleep(self.rng.uniform(0, 0.01))
        return (self.run / "checkpoints/.download").exists()

    def interrupt(self, fault):
        is_empty = not saved_steps(self.run)
        with started(self.log, self.arguments(), 0.2) as (process, child):
            self.when(process, self.is_training)
            if not self.is_training():
                child.join(600)
                assert child.exitcode == 0, self.log.read_text()
                return False
            self.check_start(is_empty)
            target = steps_logged(self.run) + self.rng.randint(1, 4)
            self.when(process, lambda: steps_logged(self.run) >= target)
            if fault.startswith("cut"):
                if not self.place.cut_in_upload(process, self.rng):
                    return False
                self.evidence["cuts inside a checkpoint's file"] += 1
            if fault == "cut, and train on":
                return self.train_through_outage(process)
            if fault.startswith("SIGTERM"):
                process.terminate()
                child.join(600)
                assert child.exitcode == 0 and mirrored_steps(self.url)[-1] == steps_logged(self.run)
            else:
                time.sleep(self.rng.uniform(0, 0.2))
        if "lose" in fault:
            self.lose_folder()
        return True

    def is_training(self):
        return "A step begins." in self.log.read_text()

    def check_start(self, was_empty):
        start = [line for line, _ in read_log(self.run / "launches.jsonl")][-1]["step"]
        assert start >= self.mirrored, f"It went on from step {start}, and the mirror had {self.mirrored}."
        if was_empty:
            self.evidence["empty folders resumed from the mirror" if start else "starts before a first upload"] += 1

    def train_through_outage(self, process):
        self.when(process, lambda: "was not updated" in self.log.read_text())
        target = steps_logged(self.run) + 2
        self.when(process, lambda: steps_logged(self.run) >= target)
        self.place.mend()
        self.when(process, lambda: "works again" in self.log.read_text())
        self.evidence["outages reported, trained through and mended"] += "works again" in self.log.read_text()
        return True

    def when(self, process, condition):
        wait_until(lambda: condition() or not alive(process))


def whole_outcome(run):
    return outcome(run), find_checkpoint(run / "checkpoints", "best").files, saved_steps(run)


def mirror_chaos(folder, kind, faults, seed, variants, settings=SETTINGS):
    """Returns how often each fault happened, and the evidence."""
    rng, hits, evidence = random.Random(seed), collections.Counter(), collections.Counter()
    data, log = write_jsonl(folder / "text.jsonl", sentences(3000)), folder / "other.log"
    with s3_bucket() if kind == "s3" else contextlib.nullcontext(Disk(folder)) as place:
        for number, variant in enumerate(itertools.cycle(rng.sample(variants, len(variants)))):
            run, reference, copy = (folder / f"{name}{number}" for name in ("run", "reference", "copy"))
            run_to_end(log, flags(reference, data, settings | variant))
            trial = Trial(run, flags(run, data, settings | variant), place, rng, evidence)
            goal = min(faults, hits.total() + FAULTS_PER_RUN)
            while hits.total() < goal and trial.mirrored < settings["train.steps"]:
                if trial.inflict(fault := rng.choice(FAULTS)):
                    hits[fault] += 1
            run_to_end(trial.log, trial.arguments())
            run_to_end(log, ["download", trial.url, copy])
            assert whole_outcome(run) == whole_outcome(copy) == whole_outcome(reference), run
            assert not leftovers(trial.url)
            print(
                f"{hits.total()} faults; run {number} {variant} and its mirror have the reference's bytes", flush=True
            )
            if hits.total() >= faults:
                break
    return dict(hits), dict(evidence)
