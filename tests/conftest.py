import logging

import pytest
import torch
from helpers import sentences, tiny, write_jsonl
from hypothesis import settings

from tokenloom import train
from tokenloom.cli.main import run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests themselves run in parallel.


@pytest.fixture(autouse=True)
def _capture_progress(caplog):
    caplog.set_level(logging.INFO, "tokenloom")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", sentences(80))


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, corpus):
    """Shared by many tests: copy it before changing it."""
    out = tmp_path_factory.mktemp("finished") / "run"
    train(tiny(out, corpus))
    return out


@pytest.fixture
def command(capsys):
    """Runs `tokenloom` in this process, and gives (status, standard output, standard error)."""

    def call(*arguments):
        try:
            status = run([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
