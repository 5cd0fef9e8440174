"""Each case learns, and ends with the same bytes however it is run."""

import json
import math
import subprocess
import sys
from pathlib import Path
from statistics import mean
from unittest import SkipTest

import numpy as np
import torch
from cases import configure

from tokenloom import TextModel, find_checkpoint, load, train

FALL = 0.7  # The last losses must be below this share of the first.
BRIEF = {"train.steps": 6}
HALFWAY = {"stop_at": 3}


def learn(case, device, folder):
    config = configure(case, device, Path(folder))
    context = train(config)
    assert {parameter.device.type for parameter in context.model.parameters()} == {device}, "It trained elsewhere."
    if case == "lora":
        frozen = {p.dtype for p in context.model.parameters() if p.ndim == 2 and not p.requires_grad}
        assert frozen == {torch.bfloat16}, f"The base is held in {frozen}."
    lines = _metrics(config.out)
    assert len(lines) == config.train.steps, f"It took {len(lines)} of {config.train.steps} steps."
    first, last, held_out = lines[0]["loss"], mean(line["loss"] for line in lines[-5:]), lines[-1]["val_loss"]
    summary = f"loss {first:.2f} to {last:.2f} in {len(lines)} steps, and {held_out:.2f} on held-out data"
    assert last < FALL * first and held_out < first, f"It did not learn: {summary}."
    _use(load(config.out, device=device), config)
    return summary


def resume(case, device, folder):
    whole, parts = _two_runs(case, device, folder)
    train(parts.override(HALFWAY))
    torch.compiler.reset()  # A new process would not have the compiled blocks.
    train(parts)
    return _compare(whole, parts)


def resume_by_command(device, folder):
    """The second half runs in a new process, whose libraries choose their kernels afresh."""
    whole, parts = _two_runs("gpt", device, folder)
    train(parts.override(HALFWAY))
    flags = ["--out", parts.out, "--device", device, "--workers", "1"]
    subprocess.run([sys.executable, "-m", "tokenloom", "train", *flags], check=True)
    return _compare(whole, parts)


def workers(case, device, folder):
    if device == "cuda" and torch.cuda.device_count() < 2:
        raise SkipTest("it needs two GPUs")
    one, two = _two_runs(case, device, folder)
    assert train(two.override({"workers": 2})).world_size == 2, "Only one worker ran."
    return _compare(one, two)


def recompute(device, folder):
    plain, recomputing = _two_runs("gpt", device, folder)
    train(recomputing.override({"train.recompute": True}))
    return _compare(plain, recomputing)


def _two_runs(case, device, folder):
    """The settings of a brief run, which is trained here, and the same settings for another folder."""
    config = configure(case, device, Path(folder)).override(BRIEF)
    train(config)
    return config, config.override({"out": Path(folder, "other")})


def _metrics(run):
    """Each step's line of metrics.jsonl, without what the clock decides. No step may have been skipped."""
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    skipped = [line["step"] for line in lines if line.get("skipped") or not 0 < line["grad_norm"] < math.inf]
    assert not skipped, f"These steps were skipped, or had no gradient: {skipped}."
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in lines]


def _compare(first, second):
    for expected, line in zip(_metrics(first.out), _metrics(second.out), strict=True):
        assert line == expected, f"The runs part at step {line['step']}:\n{expected}\n{line}"
    expected, files = (find_checkpoint(Path(config.out, "checkpoints")).files for config in (first, second))
    different = sorted(name for name in {*expected, *files} if expected.get(name) != files.get(name))
    assert not different, f"The last checkpoints differ in {', '.join(different)}."
    return f"the same metrics, and the same bytes in {len(files)} files"


def _use(loaded, config):
    """The saved model runs on the device, in the dtype that it is loaded in by default."""
    if isinstance(loaded, TextModel):
        loaded.generate(["the", "a cat"], max_tokens=8, temperature=0)  # It refuses logits that are not numbers.
        return
    with np.load(config.data.path) as arrays:
        observation = {key: arrays[key][0, 0] for key in arrays if key != "action"}
    assert np.isfinite(loaded.act(observation)).all(), "The policy's action is not a number."
