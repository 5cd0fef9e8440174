import contextlib
import hashlib
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, contents, flags, outcome, public_data
from pretrained import save_tiny

from tokenloom import TrainConfig, load
from tokenloom.core.toml import to_toml


def test_flags_and_files_mean_what_python_settings_do(tmp_path, corpus, finished_run, command):
    status, out, _ = command(*flags(tmp_path / "flags", corpus))
    assert status == 0 and out.startswith("Finished at step 8")
    other = TrainConfig.from_toml(finished_run / "config.toml").override({"train.seed": 5, "train.exact": False})
    (tmp_path / "a.toml").write_text(to_toml(other))
    command(
        "train",
        tmp_path / "a.toml",
        "--out",
        tmp_path / "file",
        "--train.seed",
        0,
        "--train.exact",
        "true",
        "--workers",
        1,
    )
    assert outcome(tmp_path / "flags") == outcome(tmp_path / "file") == outcome(finished_run)


def test_generate_prints_the_continuation_alone(finished_run, command):
    expected = load(finished_run).generate("the ", max_tokens=9, temperature=0.5, top_k=5, seed=3)
    options = "--max-tokens", 9, "--temperature", 0.5, "--top-k", 5, "--seed", 3
    assert expected and command("generate", finished_run, "--prompt", "the ", *options) == (0, expected, "")


def test_eval_and_inspect_print_json(finished_run, corpus, command):
    held_out = json.loads(command("eval", finished_run, "--json")[1])
    whole = json.loads(command("eval", finished_run, "--data.path", corpus, "--json")[1])
    assert held_out["tokens"] == pytest.approx(whole["tokens"] / 10, rel=0.2) and whole["bits_per_byte"] > whole["loss"]
    checkpoint = finished_run / "checkpoints/step-00000008"
    weights = checkpoint / "model/model.safetensors"
    expected = (
        8,
        sum(p.numel() for p in load(finished_run).model.parameters()),
        hashlib.sha256(weights.read_bytes()).hexdigest(),
    )
    for path in (finished_run, checkpoint, checkpoint / "model", weights):
        summary = json.loads(command("inspect", path, "--json")[1])
        assert (summary["step"], summary["parameters"], summary["weights_sha256"]) == expected
    assert "step 8, loss" in command("inspect", finished_run)[1]


@pytest.mark.parametrize(
    ("name", "text", "changes", "message"),
    [
        ("a.txt", None, {}, "a.txt"),
        ("a.txt", "", {}, "a.txt"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', {}, "line 2"),
        ("a.csv", "english,french\nwho is it,qui est-ce\n", {}, "french"),
        ("a.txt", "tiny", {}, "too little text"),
        ("a.txt", "text " * 99, {"model.heads": 3}, "multiple of model.heads"),
        (
            "a.txt",
            "text " * 99,
            {
                "model.width": 4096,
                "model.layers": 60,
                "model.heads": 8,
                "train.micro_batch_size": 10**6,
                "train.batch_size": 10**6,
            },
            "GB",
        ),
        ("a.txt", "text " * 99, {"model.layer": 3}, "--model.layers"),
        ("a.txt", "text " * 99, {"train.steps": 0}, "train.steps must be"),
        ("a.txt", "text " * 99, {"samples.prompts": "猫"}, "'猫'"),
        ("a.txt", "text " * 99, {"device": "abacus"}, "cannot be used"),
    ],
)
def test_a_mistake_exits_2_and_leaves_nothing(tmp_path, command, name, text, changes, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    status, out, err = command(*flags(tmp_path / "run", tmp_path / name, changes))
    assert (status, out) == (2, "") and message in err and "Traceback" not in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["notes.txt", "config.toml", "run.json"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, corpus, command, name):
    (tmp_path / name).write_text("mine")
    status, _, err = command(*flags(tmp_path, corpus))
    assert status == 2 and name in err and contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["train", "--data.path", "x"], "--out"),
        (["train", "missing.toml"], "missing.toml"),
        (["generate", "nowhere"], "does not exist"),
        (["inspect", ROOT / "docs"], "is not a run folder"),
    ],
)
def test_wrong_arguments(command, arguments, message):
    status, _, err = command(*arguments)
    assert status == 2 and message in err


@pytest.mark.parametrize("verb", [[], ["train"], ["generate"], ["eval"], ["inspect"]])
def test_help_does_not_wait_for_pytorch(verb):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tokenloom", *verb, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "usage: tokenloom" in done.stdout and " torch" not in done.stderr


def test_a_terminal_gets_a_progress_bar(tmp_path, corpus):
    reader, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "tokenloom", *flags(tmp_path / "run", corpus)]
    process = subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    screen = b""
    with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error.
        while chunk := os.read(reader, 4096):
            screen += chunk
    assert process.wait() == 0 and all(word in screen.decode() for word in ("8/8", "━", "tokens/s", "left"))


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("examples/*.toml")} - {"metaworld-space"}))
def test_the_example_settings_train(tmp_path, corpus, command, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    data, more = corpus, ["--stop-at", 1, "--workers", 1]
    if name == "pusht":
        data = public_data("robot/pusht.zarr")
    elif name == "metaworld":
        subprocess.run([sys.executable, "examples/record_metaworld.py", data := tmp_path / "data", "2"], check=True)
    elif name == "pusht-pixels":
        data, more = public_data("cameras/pusht-images.zarr"), [*more, "--data.episodes", "0-9"]
    elif name == "metaworld-pixels":  # Recording it needs OpenGL, so these frames are noise.
        rng, data = np.random.default_rng(0), tmp_path / "data.npz"
        actions = np.concatenate([rng.uniform(-1, 1, (4, 20, 3)), rng.integers(0, 2, (4, 20, 1))], axis=-1)
        frames = {f"{camera}_image": rng.integers(0, 256, (4, 20, 96, 96, 3), np.uint8) for camera in ("front", "side")}
        np.savez(data, action=actions, state=rng.normal(size=(4, 20, 4)), **frames)
    elif name == "smollm2-lora":
        more += ["--init", save_tiny(tmp_path / "base")]
    assert command("train", f"examples/{name}.toml", "--data.path", data, "--out", tmp_path / "run", *more)[0] == 0
    assert outcome(tmp_path / "run")[0] == 1
