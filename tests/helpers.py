"""Tiny runs, and ways to compare them."""

import json
import os
import random
from pathlib import Path

import pytest
import torch

from tokenloom import ModelConfig, TrainConfig, find_checkpoint
from tokenloom.core.settings import flatten
from tokenloom.models.build import build_model

ROOT = Path(__file__).parent.parent
WORDS = ["the", "a", "cat", "dog", "bird", "sees", "follows", "hides", "under", "near", "old", "red", "house", "tree"]
TINY = {
    "tokenizer": {"kind": "char"},
    "model": {"layers": 2, "width": 16, "heads": 2, "context": 16, "dropout": 0.1},
    "train": {"steps": 8, "batch_size": 6, "micro_batch_size": 2},
    "schedule": {"warmup_steps": 2},
    "validation": {"every": 4, "tokens": 100},
    "samples": {"tokens": 4},
    "workers": 1,
    "device": "cpu",
}


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) + "." for _ in range(count)]


def write_jsonl(path, texts, key="text"):
    path.write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    return path


def tiny(out, data=None, changes=None):
    return TrainConfig().override(TINY | {"out": out, "data.path": data}).override(changes or {})


def flags(out, data, changes=None):
    """The arguments of `tokenloom` that mean what `tiny` does."""
    values = flatten(TINY) | {"out": out, "data.path": data} | (changes or {})
    pairs = [(f"--{key.replace('_', '-')}", str(value)) for key, value in values.items() if value is not None]
    return ["train", *(word for pair in pairs for word in pair)]


def metrics(run):
    """Each line of metrics.jsonl, without what the clock decides."""
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in lines]


def outcome(run):
    """All that two runs must share to be the same: the last checkpoint's bytes, and every logged number."""
    checkpoint = find_checkpoint(Path(run, "checkpoints"))
    return checkpoint.step, checkpoint.files, metrics(run)


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def random_model(kind, **settings):
    """With no zero matrices, so that every part of it moves the logits."""
    shape = {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "context": 16, "vocab_size": 50} | settings
    model = build_model(ModelConfig(kind=kind, **shape))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def flip_byte(path, offset=None):
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2 if offset is None else offset] ^= 1
    path.write_bytes(raw)


def public_data(name):
    if "TOKENLOOM_DATA" not in os.environ:
        pytest.skip("TOKENLOOM_DATA does not point to the public data sets")
    return Path(os.environ["TOKENLOOM_DATA"], name)
