import gc
import logging
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import sentences, tiny, write_jsonl
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tokenloom import train
from tokenloom.cli.main import run

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],  # It reads the clock, and so fails on a busy machine.
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever of our modules are imported, so a test's examples would depend on
# the tests before it. No setting turns that off. This gives it an empty pool of them.
assert callable(providers._get_local_constants)
providers._get_local_constants = providers.Constants
torch.set_num_threads(1)  # The tests themselves run in parallel.
# A shell's background job ignores SIGINT, and so would the processes that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Spare each later garbage collection a walk over all that the imports made, which takes half a second."""
    gc.collect()
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of test ids. They may hold a timestamp, as gzip's do, and xdist needs the same ids everywhere."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def _seed_global_generators():
    """What a test draws must not depend on the tests before it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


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


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    """A copy of what version 1 of each format stored, as the working folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/version-1", tmp_path / "fixtures"))
    return tmp_path / "fixtures"
