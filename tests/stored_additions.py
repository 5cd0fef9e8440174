"""Fixtures of the kinds of run, and of the formats, that those of `stored.py` lack.

A folder of fixtures is never written again. When a format gets a new version: python tests/stored_additions.py NEW_NAME
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from helpers import metrics, sentences, tiny, write_jsonl
from looking import seeing, view, write_views
from pretrained import from_base, save_tiny, write_records
from stored import FIXTURES, make_paths_relative, write_results

from tokenloom import TrainConfig, evaluate, load, prepare_data, train
from tokenloom.cli.main import run

TEXT_RUNS = ("tuned", "sft", "mistral-lora", "on-store", "downloaded")
HALF = {"stop_at": 4, "checkpoint.keep": 1, "model.layers": 1, "model.width": 8}


def make():
    """In the working folder: runs that are stopped halfway, with their data; a shared store; and a mirror."""
    write_jsonl(Path("text.jsonl"), sentences(40))
    turns = ([{"role": "user", "content": text}, {"role": "assistant", "content": "a cat."}] for text in sentences(20))
    write_records(Path("chats.jsonl"), [{"messages": each} for each in turns])
    tuned = {"train.recipe": "tuned", "train.kernels": "fused", "train.precision": "float32", "model.dropout": None}
    narrow = {"model.layers": 2, "model.width": 64, "model.heads": 1, "model.head_width": 16, "model.mlp_width": 8}
    train(tiny("tuned", "text.jsonl", HALF | tuned | narrow))
    train(tiny("sft", "chats.jsonl", HALF | {"tokenizer.kind": "bpe", "model.context": 80}))
    base = save_tiny(Path("mistral"), "mistral", sliding_window=5)
    train(tiny("mistral-lora", "text.jsonl", HALF | from_base(base) | {"lora.rank": 2, "model.context": 16}))
    prepare_data(TrainConfig().override({"data.path": "text.jsonl", "out": "store"}))
    train(tiny("on-store", "store", HALF | {"tokenizer.kind": None}))
    small = {"vision.size": 16, "vision.keypoints": 2}
    train(seeing("camera", write_views(Path("views.npz"), 3), HALF | small))
    make_paths_relative()
    # The mirror keeps the paths of the machine that was lost.
    train(tiny("lost", "text.jsonl", HALF | {"checkpoint.mirror": str(Path("mirror").absolute())}))
    shutil.rmtree("lost")


def results():
    """Of the fixtures in the working folder, which this changes."""
    found = {}
    assert run(["download", "mirror", "downloaded"]) == 0
    for name in TEXT_RUNS:
        model = load(name)
        with torch.no_grad():
            logits = model.model(torch.tensor([model.tokenizer.encode("the cat")]))[0]
        found[f"{name} logits"] = logits[0, -1, :8].tolist()
    policy = load("camera")
    policy.reset(seed=0)
    observation = {"state": [0.1, 0.2], "images": dict.fromkeys(policy.cameras, view((0.5, -0.5)))}
    found["camera chunk"] = policy.plan(observation).ravel().tolist()
    moved = {"downloaded": {"data.path": "text.jsonl", "checkpoint.mirror": str(Path("mirror").absolute())}}
    for name in (*TEXT_RUNS, "camera"):
        changes = {"out": name, "workers": 1, "device": "cpu"} | moved.get(name, {})
        train(TrainConfig.from_toml(f"{name}/config.toml").override(changes))
        found[f"{name} resumed"] = [line["loss"] for line in metrics(name)]
        found[f"{name} validation"] = [evaluate(name).loss]
    return found


if __name__ == "__main__":
    target = (FIXTURES / sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        make()
        shutil.copytree(scratch, target)
        write_results(target, results())
