"""Pretraining with no settings, beside another checkout: python benchmarks/pretraining.py TEXT CHECKOUT [NAME ...]

TEXT is a file or a folder. The sides take turns, and a run is a whole process, from the files to its last checkpoint.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from jobs import answer, command
from measure import ROOT, timeline
from speed import alternate, row

TOKENS = 2_000_000


def python(checkout, *arguments):
    return timeline(*arguments, env={"PYTHONPATH": f"{Path(checkout, 'src')}:{ROOT / 'benchmarks'}"})


def whole_run(checkout, text, tokens):
    """The seconds of training, and then the bits per byte of all the held-out text."""
    with tempfile.TemporaryDirectory() as out:
        flags = "--data.path", text, "--out", out, "--train.tokens", tokens
        seconds, _ = python(checkout, "-m", "tokenloom", "train", *flags)[-1]
        lines = python(checkout, "-m", "tokenloom", "eval", out, "--json")
    return seconds, next(json.loads(line) for _, line in lines if line.startswith("{"))["bits_per_byte"]


def defaults(options):
    budgets = TOKENS, options.short_tokens
    sides = [partial(whole_run, ROOT, options.text, tokens) for tokens in budgets]
    theirs, *runs = alternate(options.rounds, partial(whole_run, options.checkout, options.text, TOKENS), *sides)
    for tokens, mine in zip(budgets, runs, strict=True):
        work, peer = (
            f"{tokens:,} tokens, to {mine[0][1]:.3f} bits per byte",
            f"{TOKENS:,} tokens, to {theirs[0][1]:.3f}",
        )
        row(work, [seconds for seconds, _ in mine], peer, [seconds for seconds, _ in theirs], "s")


def steps(options):
    """Twenty steps of the 15M model, after one of warm-up. Both sides take the same small batch."""

    def speed(checkout):
        changes = {"data.path": options.text, "model.size": "15m", "train.batch_size": 4}
        job = command("ours", "training_with", changes=changes, warmup=1, steps=20)
        return answer(line for _, line in python(checkout, *job))

    mine, theirs = alternate(options.rounds, partial(speed, ROOT), partial(speed, options.checkout))
    row("Steps at 15M parameters", mine, "the other checkout", theirs, "tokens/s")


BENCHMARKS = {each.__name__: each for each in (defaults, steps)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("checkout")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)} (default: all)")
parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
parser.add_argument("--short-tokens", type=int, default=600_000, help="a second budget for our side")
arguments = parser.parse_args()
for name in arguments.names or BENCHMARKS:
    BENCHMARKS[name](arguments)
