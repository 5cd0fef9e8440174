"""`make gpu-check` reports a check that fails, crashes or hangs, and goes on to the next."""

import asyncio
import importlib
import sys
from pathlib import Path

import pytest

FAULTS = """
import os, resource, signal, time, unittest

def process(device, folder):
    print("earlier output")
    return str(os.getpid())

def skip(device, folder):
    raise unittest.SkipTest("a reason")

def fail(device, folder):
    raise RuntimeError("a fault")

def crash(device, folder):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)

def hang(device, folder):
    time.sleep(600)

def freeze(device, folder):
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The script as a module, whose workers find the functions above."""
    (tmp_path / "faults.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parent)
    before = set(sys.modules)
    yield importlib.import_module("check")
    for name in {"check", "isolation", "gpu", "jobs", "measure"} - before:  # Other scripts have modules so named.
        del sys.modules[name]


def results(check, folder, checks, limit=None):
    session = check.Session("cpu", str(folder), skips_optional=False)
    session.limit = limit or session.limit
    asyncio.run(session.run_all(checks, jobs=1))
    return list(session.results.values())


def test_a_process_is_kept_until_a_check_fails_or_needs_a_new_one(check, tmp_path, capsys):
    functions = ["process", "skip", "process", "fail", "process", "crash", "process"]
    checks = [check.Check(str(number), f"faults:{name}") for number, name in enumerate(functions)]
    checks += [
        check.Check("extra", "faults:fail", needs=("absent",)),
        check.Check("alone", "faults:process", alone=True),
    ]
    first, skip, second, fail, third, crash, fourth, extra, alone = results(check, tmp_path, checks)
    assert first == second and len({first, third, fourth, alone}) == 4
    assert {each.status for each in (first, third, fourth, alone)} == {"ok"}
    assert (skip, extra) == (("skipped", "a reason"), ("skipped", "it needs absent"))
    assert fail.status == "failed" and fail.value.startswith("Traceback") and fail.value.endswith("Error: a fault")
    assert crash.status == "failed" and "Segmentation fault" in crash.value and "in crash" in crash.value
    assert capsys.readouterr().out.count("FAILED") == 2


@pytest.mark.parametrize("fault", ["hang", "freeze"])
def test_a_check_that_never_ends_fails(check, tmp_path, fault):
    (result,) = results(check, tmp_path, [check.Check(fault, f"faults:{fault}")], limit=1)
    assert result.status == "failed" and result.value.endswith("It did not end within 1 s.")


def test_when_no_time_is_left_only_an_optional_check_is_skipped(check, tmp_path, monkeypatch):
    monkeypatch.setitem(check.SHARED_SECONDS, "cpu", 0)
    checks = [check.Check(str(optional), "faults:process", optional=optional) for optional in (False, True)]
    assert [result.status for result in results(check, tmp_path, checks)] == ["failed", "skipped"]
