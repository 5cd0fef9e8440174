"""Kill real trainers at random, and check that every run ends as an unbroken one does.

With --mirror, the run folder is deleted too, and the mirror is cut off in mid-upload.
"""

import argparse
import collections
import itertools
import random
import shutil
import tempfile
import time
from pathlib import Path

from helpers import flags, outcome, saved_steps, sentences, write_jsonl
from mirror_chaos import mirror_chaos
from processes import alive, family, kill, running, steps_logged, wait_until

KILLS_PER_RUN = 20
# It saves and deletes at every step, so that many kills land there.
SETTINGS = {
    "train.steps": 120,
    "train.batch_size": 8,
    "checkpoint.every": 1,
    "checkpoint.keep": 2,
    "tokenizer.kind": "bpe",
}
VARIANTS = [
    {"model.kind": kind, "optimizer.kind": optimizer, "data.packing": packing}
    for kind, optimizer, packing in itertools.product(("gpt", "lstm"), ("muon", "adamw"), ("windows", "documents"))
]


def await_moment(moment, run, process, rng):
    def when(condition):
        wait_until(lambda: condition() or not alive(process))

    if moment == "preparing":
        when((run / "data.unfinished").exists)
        time.sleep(rng.uniform(0, 0.05))
    elif moment == "starting":
        time.sleep(rng.uniform(0, 5))
    else:
        target = steps_logged(run) + rng.randint(1, 4)
        when(lambda: steps_logged(run) >= target)
        if moment == "training":
            time.sleep(rng.uniform(0, 0.05))
        else:
            pattern = {"saving": ".step-????????.partial", "deleting": ".step-*.old.partial"}[moment]
            deadline = time.monotonic() + 0.3
            when(lambda: any(run.glob(f"checkpoints/{pattern}")) or time.monotonic() > deadline)


def finish(run, data, settings):
    with running(run.with_suffix(".log"), *flags(run, data, settings)) as process:
        assert process.wait(300) == 0, run.with_suffix(".log").read_text()
    return outcome(run)


def chaos(folder, kills, seed, settings=SETTINGS):
    """Returns how many kills hit each moment."""
    rng, hits = random.Random(seed), collections.Counter()
    data = write_jsonl(folder / "text.jsonl", sentences(3000))
    for number, variant in enumerate(itertools.cycle(rng.sample(VARIANTS, len(VARIANTS)))):
        run, goal = folder / f"run{number}", min(kills, hits.total() + KILLS_PER_RUN)
        reference = finish(folder / f"reference{number}", data, settings | variant)
        while hits.total() < goal:
            moment = rng.choice(["preparing", "starting", "training", "training", "saving", "deleting"])
            if moment == "preparing":
                shutil.rmtree(run / "data", ignore_errors=True)
            saved = max(saved_steps(run), default=0)
            with running(
                run.with_suffix(".log"), *flags(run, data, settings | variant | {"workers": rng.randint(1, 4)})
            ) as process:
                await_moment(moment, run, process, rng)
                if not alive(process):  # It has finished, which the comparison below confirms.
                    break
                everyone = family(process)
                kill(rng.choice([everyone, everyone[:1], everyone[-1:]]))
                wait_until(lambda: not any(map(alive, everyone)), 30)  # noqa: B023
            hits[moment] += 1
            assert max(saved_steps(run), default=0) >= saved, "A saved step was lost."
        assert finish(run, data, settings | variant | {"workers": rng.randint(1, 4)}) == reference, run
        assert not list(run.rglob("damaged-*")), run
        print(f"{hits.total()} kills; run {number} {variant} ends with its reference's bytes", flush=True)
        if hits.total() >= kills:
            break
    return hits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="?", type=int, default=200)
    parser.add_argument("seed", nargs="?", type=int, default=0)
    parser.add_argument("--mirror", choices=["s3", "file"], help="an S3 server on loopback, or a file:// URL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.mirror:
            print(*mirror_chaos(Path(scratch), options.mirror, options.faults, options.seed, VARIANTS), sep="\n")
        else:
            print(dict(chaos(Path(scratch), options.faults, options.seed)))


if __name__ == "__main__":
    main()
