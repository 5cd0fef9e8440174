"""The part of the public surface that shows only in use: JSON keys, exit codes and the policy server's protocol."""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np
from fastapi import FastAPI
from fastapi.testclient import TestClient
from helpers import flip_byte
from robots import ENV
from serving import packed
from stored import BASE, FIXTURES

import tokenloom
from tokenloom.cli.main import run
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.policy import policy_routes

# These run among the fixtures of version 1.
JSON_COMMANDS = {
    "inspect, of a text model": "inspect gpt",
    "inspect, of a LoRA": "inspect lora",
    "inspect, of a policy": "inspect policy",
    "eval, of a text model": "eval gpt",
    "eval, of a policy": "eval policy",
    "generate": "generate gpt --prompt the --max-tokens 2 --seed 0",
    "rollout": f"rollout policy --env {ENV} --episodes 1 --max-steps 2",
    "codec report": "codec report codec",
    "data show, of text": "data show --data.path text.jsonl --count 1",
    "data show, of pairs": "data show --data.path pairs.jsonl --count 1",
    "data show, of episodes": "data show --data.path reach.jsonl",
}
# The keys inside these are names from the user's data, or settings, which have lines of their own.
OPAQUE = {"model", "errors", "joint_errors", "fps", "limits", "interventions"}


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        try:
            return run(line.split()), output.getvalue()
        except SystemExit as stop:
            return stop.code, ""


def keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}.{key}"
            if key not in OPAQUE:
                yield from keys(inner, f"{prefix}.{key}")


def json_keys():
    for name, line in JSON_COMMANDS.items():
        status, output = command(f"{line} --json")
        assert status == 0, line
        yield from (f"JSON of {name}: {key}" for key in keys(json.loads(output)))
    lines = Path("gpt/metrics.jsonl").read_text().splitlines()
    assert command("train --out gpt --workers 1 --device cpu")[0] == 0
    for line in Path("gpt/metrics.jsonl").read_text().splitlines()[len(lines) :]:
        yield from (f"JSON of metrics.jsonl: {key}" for key in keys(json.loads(line)))


def exit_codes():
    flip_byte(Path(BASE, "model/model.safetensors"))
    lines = {
        "success": "inspect lstm",
        "an unknown command": "trian",
        "an unknown flag": "inspect lstm --unheard-of",
        "a missing file": "inspect nowhere",
        "a damaged file": f"generate {BASE}",
        "a run that stops early": "train --out lstm --workers 1 --stop-at 5",
        "the same with --unfinished-exit-code 75": "train --out lstm --workers 1 --stop-at 6 --unfinished-exit-code 75",
    }
    for case, line in lines.items():
        yield f"exit code of {case}: {command(line)[0]}"
    for case, error in {"Ctrl-C": KeyboardInterrupt, "a failing disk": OSError}.items():
        with mock.patch("tokenloom.cli.commands.inspect.run", side_effect=error):
            yield f"exit code of {case}: {command('inspect lstm')[0]}"


def websocket_protocol():
    """A request key counts as read if a senseless value of it is refused, since unknown keys are passed over."""
    app, state = FastAPI(), packed(np.array([0.1, 0.2, 0.5, -0.5], np.float32))
    app.include_router(policy_routes(tokenloom.load("policy"), "policy", ServeConfig()))
    with TestClient(app).websocket_connect("/") as socket:

        def ask(observation):
            socket.send_bytes(msgpack.packb(observation))
            return socket.receive()

        yield from (f"WebSocket metadata: {key}" for key in keys(msgpack.unpackb(socket.receive_bytes())))
        for name in ("state", "observation/state", "observation.state"):
            if answer := ask({name: state}).get("bytes"):
                yield f"WebSocket request: .{name}"
                yield from (f"WebSocket answer: {key}" for key in keys(msgpack.unpackb(answer)))
        for name in ("reset", "seed", "robot", "command", "executed", "prefix"):
            if ask({"state": state, "reset": True, name: {"no": "sense"}}).get("text"):
                yield f"WebSocket request: .{name}"
        yield f"WebSocket error: a {'text' if ask({}).get('text') else 'binary'} frame"


def surface_in_use():
    with tempfile.TemporaryDirectory() as scratch:
        fixtures = shutil.copytree(FIXTURES / "version-1", Path(scratch, "fixtures"))
        with contextlib.chdir(fixtures):
            return [*json_keys(), *websocket_protocol(), *exit_codes()]
