"""What `inspect`, `export` and the other commands tell of a run, and what they never pass on."""

import json
import logging
import resource
import shutil
import sys

import pytest
from helpers import tiny

from tokenloom import export, train
from tokenloom.core.log import reporting
from tokenloom.core.progress import progress_bar
from tokenloom.inference.text.model import Conversation, TextModel

ESCAPES = "\x1b]0;title\x07\x9b2J"


def test_an_unfinished_run_is_known_as_such(tmp_path, corpus, finished_run, command, caplog):
    def finished(*words):
        return json.loads(command("inspect", *words, "--json")[1])["finished"]

    run = tmp_path / "run"
    train(tiny(run, corpus, {"train.steps": 100_000, "stop_at": 2}))
    assert finished(run) is False and "finished False" in " ".join(command("inspect", run)[1].split())
    assert command("export", run, tmp_path / "early")[0] == 0 and "at step 2 of 100,000" in caplog.text

    caplog.clear()
    for rule in ("latest", "step:4", "step-00000004"):
        assert finished(finished_run, "--rule", rule) is True
        export(finished_run, tmp_path / rule.replace(":", ""), rule=rule)
    assert "unfinished" not in caplog.text and finished(finished_run / "checkpoints/step-00000004") is False

    never_better = {"validation.patience": 1, "validation.min_delta": 100, "validation.every": 2}
    assert train(tiny(run, corpus, never_better | {"train.steps": 100_000})).step == 6 and finished(run) is True
    train(tiny(run, corpus, never_better | {"train.steps": 100_000, "validation.patience": 5, "stop_at": 6}))
    assert finished(run) is False


@pytest.mark.parametrize(("kind", "most_bytes"), [("gpt", 100), ("gpt", 10_000), ("lstm", 100)])
def test_a_failed_export_names_its_cause_and_leaves_nothing(tmp_path, corpus, finished_run, command, kind, most_bytes):
    run = finished_run if kind == "gpt" else tmp_path / "lstm"
    if kind == "lstm":
        train(tiny(run, corpus, {"model.kind": kind, "stop_at": 1}))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        status, out, error = command("export", run, tmp_path / "exports/out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, out, error.count("\n"), error.count("File too large")) == (1, "", 1, 1)
    assert f"Could not export to {tmp_path / 'exports/out'}" in error and not list(tmp_path.glob("exports/*"))


def test_the_model_card_has_no_local_path_and_no_markup(tmp_path, corpus, finished_run, monkeypatch):
    shutil.copytree(finished_run, tmp_path / "private/base")
    monkeypatch.chdir(tmp_path)
    train(tiny("tuned", corpus, {"init": "private/base", "stop_at": 1}))
    monkeypatch.chdir(tmp_path / "tuned")
    name = "<img src=x> [a](b) _c_ ```\n# my_model\x1b"
    export(".", tmp_path / name)
    card = (tmp_path / name / "README.md").read_text()
    assert "private" not in card and not {"<", "\x1b"} & set(card) and card.count("`") == 6
    assert "\n# &#60;img src&#61;x&#62; &#91;a&#93;&#40;b&#41; &#95;c&#95; " in card and "my_model" in card
    assert eval(card.partition('"text-generation", ')[2].partition(')("Once')[0]) == name


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("name", ["generate", "chat"])
def test_generated_text_is_exact_in_a_pipe_and_harmless_on_a_terminal(
    finished_run, command, monkeypatch, name, is_terminal
):
    lines = iter(["hello", "/quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    monkeypatch.setattr(TextModel, "stream", lambda *_, **__: ["a\r", "\n\tb", ESCAPES])
    monkeypatch.setattr(Conversation, "say", TextModel.stream)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    expected = "a\n\tb\ufffd]0;title\ufffd\ufffd2J" if is_terminal else f"a\r\n\tb{ESCAPES}"
    assert command(name, finished_run)[1].removesuffix("\n") == expected


def test_a_name_in_a_table_stays_text_and_is_exact_in_json(finished_run, tmp_path, command):
    run = shutil.copytree(finished_run, tmp_path / ESCAPES)
    assert not set("\x1b\x07\x9b") & set(command("inspect", run)[1])
    assert ESCAPES in json.loads(command("inspect", run, "--json")[1])["path"]


def test_warnings_and_progress_stay_text(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", False)  # So that pytest's handler is not seen.
    monkeypatch.setattr(logging.getLogger("tokenloom"), "handlers", [])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with reporting(), progress_bar("file", 1, 0) as draw:
        logging.getLogger("tokenloom.data").warning("The column %s is unused.", ESCAPES)
        draw(1, f"[/red]{ESCAPES}")
    error = capsys.readouterr().err
    assert error.count("\ufffd]0;title\ufffd\ufffd2J") >= 2 and "[/red]" in error and "\x1b]" not in error
