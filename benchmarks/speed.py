"""Us against our peers on the CPU, as a Markdown table: python benchmarks/speed.py [--rounds N] [NAME ...]

Each figure comes from a fresh process, and the sides take turns, since a machine's speed drifts. A ratio is
the median of those within each round, and above 1 we are ahead.
"""

import argparse
import functools
import json
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import ours
from jobs import CORES, SHAPES, answer, command, training_flops, weights
from measure import ROOT, public_data, timeline, tokenloom

HUGGING_FACE = "peers.hugging_face"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"
TARGET_LOSS, SEEDS = 1.898, (0, 1, 2)
STEP_TOKENS = 3072
LIMITS = {}


def run(*arguments):
    return answer(line for _, line in timeline(*arguments))


def job(module, function, launcher=(), **arguments):
    """A function that measures once."""
    return functools.partial(run, *launcher, *command(module, function, **arguments))


def alternate(rounds, *sides):
    """The figures of each side, a round after another."""
    return list(zip(*([side() for side in sides] for _ in range(rounds)), strict=True))


class BestWay:
    """A side that can work in several ways. It tries all in its first round, and keeps to the fastest."""

    def __init__(self, ways):
        self.ways, self.name = ways, None

    def __call__(self):
        speeds = {name: self.ways[name]() for name in ([self.name] if self.name else self.ways)}
        self.name = max(speeds, key=speeds.get)
        return speeds[self.name]


def limit(unit):
    """Measure the machine again. A disturbed reading would flatter us, so the best so far counts."""
    for name, value in job("limits", "limits")().items():
        LIMITS[name] = max(value, LIMITS.get(name, 0))
    return max(value for name, value in LIMITS.items() if name.startswith(unit))


def row(work, mine, peer, theirs, unit, most=None):
    def figure(values):
        value = median(values)
        return f"{value:,.{0 if value >= 100 else 1}f} {unit}"

    ratios = [b / a if unit == "s" else a / b for a, b in zip(mine, theirs, strict=True)]
    ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    share = f"{median(mine) / most:.0%}" if most else ""
    print(f"| {work} | {figure(mine)} | {peer} | {figure(theirs)} | {ratio} | {share} |", flush=True)


def shakespeare(text, scratch, rounds):
    """The slow peer runs once, between our seeds. No time includes scoring the whole validation split."""

    def us(seed):
        out = scratch / f"seed-{seed}"
        cold = {name: str(scratch / f"{name}-{seed}") for name in ("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        flags = "--data.path", text, "--out", out, "--train.seed", seed, "--device", "cpu"
        seconds, _ = timeline("-m", "tokenloom", "train", ROOT / "examples/shakespeare.toml", *flags, env=cold)[-1]
        loss = tokenloom("eval", out, "--json").json()["loss"]
        if loss > TARGET_LOSS:
            sys.exit(f"Seed {seed} ended at a loss of {loss:.4f}, above the target of {TARGET_LOSS}.")
        return seconds, loss

    first = us(SEEDS[0])
    lines = timeline(ROOT / "benchmarks/peers/plain_loop.py", text, scratch, SEEDS[0])
    mine, losses = zip(first, *map(us, SEEDS[1:]), strict=True)
    result = next(json.loads(line) for _, line in lines if line.startswith("{"))
    theirs = [lines[-1][0] - result["scoring_seconds"]] * len(SEEDS)
    peer = "our own plain PyTorch loop with nanoGPT's CPU recipe"
    row(f"Tiny Shakespeare to a loss of {TARGET_LOSS}, whole process", mine, peer, theirs, "s")
    ends = ", ".join(f"{loss:.3f}" for loss in losses)
    yield f"Tiny Shakespeare: our seeds ended at losses of {ends}, and the plain loop at {result['loss']:.3f}."


def training(text, scratch, rounds):
    limit("GFLOP/s")
    for shape, warmup, steps in (("0.8M", 5, 20), ("15M", 1, 2)):
        batch = STEP_TOKENS // SHAPES[shape]["context"]
        work = {"text": text, "shape": shape, "batch": batch, "warmup": warmup, "steps": steps}
        processes = max(count for count in range(1, CORES + 1) if batch % count == 0)
        layouts = {
            "processes": {"workers": processes, "train.micro_batch_size": batch // processes},
            "threads": {"workers": 1, "threads": CORES, "train.micro_batch_size": batch},
        }
        as_the_peer = {"device": "cpu", "train.precision": "float32"}  # Our default is bfloat16 where that is faster.
        us = BestWay({k: job("ours", "training", **work, changes=v | as_the_peer) for k, v in layouts.items()})
        gloo = {"ddp_backend": "gloo"}
        them = BestWay(
            {
                "processes": job(HUGGING_FACE, "training", (*TORCHRUN, processes), **work, changes=gloo),
                "threads": job(HUGGING_FACE, "training", **work, changes={}),
            }
        )
        mine, theirs = alternate(rounds, us, them)
        most = 1e9 * limit("GFLOP/s") / training_flops(shape)
        row(f"Training, {shape} parameters", mine, "Trainer", theirs, "tokens/s", most)
        yield f"Training at {shape}: we were faster with {us.name}, and the Trainer with {them.name}."


def launch(text, scratch, rounds):
    """Until the process reports a step. We start from the command line, and the Trainer from a script."""
    shape, batch = "0.8M", STEP_TOKENS // SHAPES["0.8M"]["context"]
    settings = scratch / "settings.toml"
    settings.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in ours.settings(str(text), shape, batch).items()))

    def us(out, step):
        return "-m", "tokenloom", "train", settings, "--device", "cpu", "--out", out, "--stop-at", step

    def them(out, step):
        return command(HUGGING_FACE, "launch", text=text, shape=shape, batch=batch, out=out, resume=step > 1)

    def until_step(side, step, folders):
        lines = timeline(*side(scratch / f"{side.__name__}-{next(folders)}", step))
        return next(seconds for seconds, line in lines if re.search(rf"step {step}/", line))

    def import_torch():
        return next(seconds for seconds, line in timeline("-c", "import torch; print('done')") if line == "done\n")

    sides = [functools.partial(until_step, side, step, iter(range(rounds))) for step in (1, 2) for side in (us, them)]
    imports, mine, theirs, resumed, theirs_resumed = alternate(rounds, import_torch, *sides)
    row("Launch to the first step", mine, "Trainer", theirs, "s")
    row("The same after a resume", resumed, "Trainer", theirs_resumed, "s")
    yield f"Launch: `import torch` alone takes {median(imports):.1f} s."


def decoding(text, scratch, rounds):
    small = {"shape": "0.8M", "tokens": 56, "repeats": 5}  # With the prompt, this fills the context.
    mine, theirs = alternate(
        rounds, job("ours", "decoding", **small), job(HUGGING_FACE, "decoding", **small, threads=[1, CORES])
    )
    row("Greedy decoding, 0.8M parameters", mine, "transformers", theirs, "tokens/s")

    large = {"shape": "135M", "tokens": 48, "repeats": 1}
    most = 1e9 * limit("GB/s") / weights("135M")  # With a byte for each weight, read once a token.
    mine, theirs, rounded = alternate(
        rounds,
        job("ours", "decoding", **large),
        job(HUGGING_FACE, "decoding", **large, threads=[CORES]),
        job("ours", "decoding", **large, int8=True),
    )
    row("Greedy decoding, 135M parameters", mine, "transformers", theirs, "tokens/s", most / 4)
    row("The same with int8 weights", rounded, "transformers, float32", theirs, "tokens/s", most)
    return ()


def tokenizing(text, scratch, rounds):
    """About 17 MB of Tiny Shakespeare's lines in random order, with a BPE of 4,096 tokens."""
    from tokenloom.text.fit import fit_bpe

    lines = text.read_text().splitlines(keepends=True)
    work = {"text": scratch / "text.txt", "tokenizer": scratch / "tokenizer.json"}
    work["text"].write_text("".join(random.Random(0).choices(lines, k=600_000)))
    fit_bpe(lines, 4096).backend.save(str(work["tokenizer"]))
    mine, theirs = alternate(rounds, *(job(side, "tokenizing", **work) for side in ("ours", "peers.batch_encoding")))
    row("Tokenizing a file into the store", mine, "`tokenizers` batch encoding alone", theirs, "MB/s")
    return ()


def bucketing(text, scratch, rounds):
    """Each speech of Tiny Shakespeare is a document. With a single bucket, batches are simply shuffled."""
    speeches, context = scratch / "speeches.jsonl", 256
    speeches.write_text("".join(json.dumps({"text": each}) + "\n" for each in text.read_text().split("\n\n")))
    work = {"text": speeches, "shape": "0.8M", "batch": 16, "warmup": 3, "steps": 30}
    changes = {"device": "cpu", "data.packing": "documents", "model.context": context, "train.micro_batch_size": 8}
    sides = (job("ours", "training", **work, changes=changes | {"train.buckets": b}) for b in ("auto", [context]))
    mine, theirs = alternate(rounds, *sides)
    row("Variable-length training, bucketed", mine, "our loop, shuffled and padded", theirs, "tokens/s")
    return ()


# Each prints its rows, and gives the notes that go under the table.
BENCHMARKS = {each.__name__: each for each in (shakespeare, training, launch, decoding, tokenizing, bucketing)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side (default: 2)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    text, notes = public_data("text/shakespeare.txt"), []
    print("| Work | Ours | Peer | The peer's | Times as fast | Our share of the limit |\n|---|---|---|---|---|---|")
    for name in options.names or BENCHMARKS:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            notes += BENCHMARKS[name](text, Path(scratch), options.rounds)
        print(f"({name} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
    if LIMITS:
        notes.append(f"Limits of {CORES} cores: {', '.join(f'{value:.0f} {name}' for name, value in LIMITS.items())}.")
    print("", *(f"- {note}" for note in notes), sep="\n")


if __name__ == "__main__":
    main()
