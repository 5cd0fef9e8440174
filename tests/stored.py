"""The fixtures of the stored formats, and the results that they must go on giving.

A folder of fixtures is never written again. When a format gets a new version: python tests/stored.py NEW_NAME
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from helpers import metrics, sentences, tiny, write_jsonl
from robots import reaching, tiny_policy

from tokenloom import TrainConfig, evaluate, load, train
from tokenloom.actions import ActionCodec, ActionSpace
from tokenloom.storage.integrity import checksums
from tokenloom.storage.records import read_record, write_record

FIXTURES = Path(__file__).with_name("fixtures")
RUNS = {"gpt": "text.jsonl", "lstm": "text.jsonl", "lora": "pairs.jsonl", "policy": "reach.jsonl"}
BASE = "gpt/checkpoints/step-00000004"
TIME = np.arange(40)[:, None]
MOTION = np.hstack([np.sin(TIME / [3, 4, 5, 6, 7, 8]) / 4, np.where(TIME % 20 < 9, -1, 1)])


def make():
    """In the working folder: four runs, each stopped halfway, with their data; and a codec."""
    write_jsonl(Path("text.jsonl"), sentences(40))
    pairs = ({"prompt": text, "chosen": "the cat.", "rejected": text} for text in sentences(20))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    reaching(Path("reach.jsonl"), 4)
    half = {"stop_at": 4, "model.layers": 1, "model.width": 8}
    train(tiny("gpt", RUNS["gpt"], half | {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 270, "model.context": 80}))
    train(tiny("lstm", RUNS["lstm"], half | {"model.kind": "lstm", "optimizer.kind": "adamw"}))
    train(
        tiny("lora", RUNS["lora"], half | {"init": BASE, "lora.rank": 2, "tokenizer.kind": None, "model.context": None})
    )
    train(tiny_policy("policy", RUNS["policy"], half | {"robot.angles": [3], "robot.offsets": [[2, 0]]}))
    space = ActionSpace.preset("libero", order=2)
    ActionCodec.fit(MOTION, space=space, horizon=10, vocab_size=64, bootstrap_context=True).save("codec")
    make_paths_relative()


def make_paths_relative():
    """Where the fixtures were made is nobody's business. Checksums are written again, from the inside out."""
    here = f"{Path.cwd()}{os.sep}"
    for path in Path().rglob("config.toml"):
        path.write_text(path.read_text().replace(here, ""))
    for name, kind in (("model.json", "model"), ("manifest.json", "checkpoint")):
        for path in Path().rglob(name):
            record = json.loads(json.dumps(read_record(path, kind, 1)).replace(here, ""))
            record["files"] = {key: checksums(path.parent)[key] for key in record["files"]}
            write_record(path, kind, 1, record)
    for path in Path().rglob(".lock"):
        path.unlink()


def results():
    """Of the fixtures in the working folder, which this changes."""
    found = {}
    for name in ("gpt", "lstm", "lora"):
        model = load(name)
        with torch.no_grad():
            found[f"{name} logits"] = model.model(torch.tensor([model.tokenizer.encode("the cat")]))[0][
                0, -1, :8
            ].tolist()
    policy = load("policy")
    policy.temperature = 0.5
    policy.reset(seed=0)
    found["policy chunk"] = policy.plan([0.1, 0.2, 0.5, -0.5]).ravel().tolist()
    codec, rest = ActionCodec.load("codec"), {"previous_first_order": np.zeros(7)}
    found["codec ids"] = codec.encode(MOTION[:10], **rest)
    found["codec motion"] = codec.decode(found["codec ids"], **rest)[-1].tolist()
    found["codec report"] = [codec.report.frames]
    for name in reversed(RUNS):  # The LoRA goes first, while its base is sure to be there.
        found[f"{name} validation"] = [evaluate(name).loss]
        train(TrainConfig.from_toml(f"{name}/config.toml").override({"workers": 1, "device": "cpu"}))
        found[f"{name} resumed"] = [line["loss"] for line in metrics(name)]
    return found


def write_results(folder, found):
    lines = (f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in found.items())
    (folder / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    target = (FIXTURES / sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make()
        shutil.copytree(scratch, target)
        write_results(target, results())
