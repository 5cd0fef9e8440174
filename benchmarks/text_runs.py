"""Whole processes, from a raw file to a model: python benchmarks/text_runs.py [NAME ...]"""

import sys
import tempfile

from measure import ROOT, public_data, tokenloom

RUNS = {
    "example": ("text/shakespeare.txt", ROOT / "examples/shakespeare.toml"),
    "defaults": ("text/shakespeare.txt",),
    "poems": ("text/poems-zh.csv", "--model.kind", "lstm"),
}

for name in sys.argv[1:] or RUNS:
    data, *settings = RUNS[name]
    with tempfile.TemporaryDirectory() as out:
        seconds = tokenloom("train", *settings, "--data.path", public_data(data), "--out", out).seconds
        score, about = (tokenloom(verb, out, "--json").json() for verb in ("eval", "inspect"))
        print(
            f"{name}: {about['parameters']:,} parameters, {seconds:.0f} s, "
            f"loss {score['loss']:.3f}, {score['bits_per_byte']:.3f} bits per byte"
        )
        print(tokenloom("generate", out, "--seed", 0, "--max-tokens", 100).output, flush=True)
