"""Use a trained run as a user would, and write down the results for comparison."""

import contextlib
import dataclasses
import inspect
import json

import numpy as np
import torch
from command import run_command
from own_parts import Bigram

from tokenloom import evaluate, export, load, load_artifact


def released_matmuls():
    """The release took oneDNN's on every x86 CPU. The present code takes the faster ones, which round otherwise."""
    try:
        from tokenloom.models.onednn import preferring
    except ImportError:
        return contextlib.nullcontext()
    return preferring(True)


def write_results(case, folder):
    """Write `results.json` and `exports/` beside the run in `folder`."""
    run = folder / "run"
    summary = json.loads(run_command("inspect", run, "--json"))
    # Stopping saves a checkpoint that an unbroken run does not have, so only the last one is compared.
    summary["checkpoints"] = summary["checkpoints"][-1:]
    with released_matmuls():
        results = {"inspect": summary} | USES[case.use](case, run)
        if case.use in ("text", "chat", "policy"):
            results["evaluate"] = dataclasses.asdict(evaluate(run))
    if case.use != "own":
        export(run, folder / "exports/model")
    if "lora.rank" in case.settings:
        export(run, folder / "exports/adapter", adapter=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2, sort_keys=True), encoding="utf-8")


def generations(model):
    """Two of the texts are long enough to pass the end of a tiny model's context."""
    with torch.no_grad():
        logits, _ = model.model(torch.tensor([model.tokenizer.encode("the cat")]))
    return {
        "logits": logits[0, -1].tolist(),
        "greedy": model.generate("the cat", max_tokens=24, temperature=0),
        "seeded": model.generate("the cat", max_tokens=24, temperature=0.9, top_k=20, top_p=0.95, seed=1),
        "batch": model.generate(["a dog", "the old bird"], max_tokens=6, seed=2),
    }


def use_text(case, run):
    return generations(load(run))


def use_chat(case, run):
    model = load(run)
    reply = model.chat([{"role": "user", "content": "the cat"}], max_tokens=8, seed=3)
    return generations(model) | {"reply": reply}


def use_own_model(case, run):
    return generations(load(run, model=Bigram()))


def use_ids(case, run):
    with torch.no_grad():
        return {"logits": load_artifact(run).model(torch.tensor([[1, 2, 3]]))[0, -1].tolist()}


def use_policy(case, run):
    # These states ignore the commands, so the safety limits, which the release lacks, would rightly step in.
    has_limits = "limits" in inspect.signature(load).parameters
    policy, episodes = load(run, limits={"safety": False}) if has_limits else load(run), []
    for reset, state in case.episodes:
        for temperature in (0, 0.7):
            policy.temperature = temperature
            policy.reset(seed=0, **reset)
            plan = policy.plan(state).tolist()
            policy.reset(seed=1, **reset)
            actions = [policy.act(np.add(state, 0.02 * frame)).tolist() for frame in range(10)]
            episodes.append({"plan": plan, "actions": actions})
    return {"episodes": episodes}


USES = {"text": use_text, "chat": use_chat, "own": use_own_model, "ids": use_ids, "policy": use_policy}
