"""SmolLM2-135M-Instruct with LoRA, on instructions and on preferences, and what int8 weights cost it.

python benchmarks/fine_tuning.py [instructions] [preferences] [int8]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from measure import ROOT, public_data, tokenloom

from tokenloom import TrainConfig, load

EXAMPLE = ROOT / "examples/smollm2-lora.toml"


def tune(name, run, *flags):
    """The first launch takes one step at a rate near 0, so its validation is that of the pretrained model."""
    arguments = "train", EXAMPLE, "--data.path", public_data(f"text/{name}.json"), *flags
    tokenloom(*arguments, "--out", run / "before", "--validation.every", 1, "--stop-at", 1, "--optimizer.lr", 1e-12)
    finished = tokenloom(*arguments, "--out", run / "after")
    print(f"{name}: {finished.seconds:.0f} s, {finished.peak_mb:.0f} MB in the largest worker")
    for when in ("before", "after"):
        last = json.loads((run / when / "metrics.jsonl").read_text().splitlines()[-1])
        print(when, {key: value for key, value in last.items() if key.startswith(("val_", "samples"))}, flush=True)


@torch.no_grad()
def int8():
    for rounded in (False, True):
        model = load(TrainConfig.from_toml(EXAMPLE).init, int8=rounded)
        ids = torch.tensor(model.tokenizer.encode(public_data("text/shakespeare.txt").read_text()[-20_000:])[:4096])
        losses = [
            torch.nn.functional.cross_entropy(model.model(row[None, :-1])[0][0], row[1:]) for row in ids.split(512)
        ]
        print(f"int8 {rounded}: loss {torch.stack(losses).mean():.4f}", flush=True)


for name in sys.argv[1:] or ("instructions", "preferences", "int8"):
    with tempfile.TemporaryDirectory() as scratch:
        int8() if name == "int8" else tune(name, Path(scratch), *("--train.steps", 20) * (name == "preferences"))
