"""An install and a home folder that cannot be written to, as in a container."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenloom


@pytest.fixture
def python(tmp_path):
    """Runs Python on a copy of the package. Files stand where its caches would go, which stops even root."""
    shutil.copytree(
        Path(tokenloom.__file__).parent, tmp_path / "tokenloom", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in [*tmp_path.rglob("__init__.py")]:
        path.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}

    def call(*arguments, **variables):
        variables |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return call


def test_kernels_run_without_a_cache_and_the_advice_gives_them_one(tmp_path, python):
    code = "from tokenloom.actions.kernels.parse import _ceil_div; print(_ceil_div(7, 2))"
    result = python("-c", code)
    assert result.stdout == "4\n" and result.stderr.count("Set NUMBA_CACHE_DIR") == 1
    assert python("-c", code, NUMBA_CACHE_DIR=str(tmp_path / "cache")).stderr == ""
    assert list((tmp_path / "cache").rglob("*.nbc"))


def test_only_one_module_asks_numba_for_a_cache():
    package = Path(tokenloom.__file__).parent
    assert [path.name for path in package.rglob("*.py") if "njit" in path.read_text()] == ["jit.py"]


@pytest.mark.slow
def test_generate_gives_the_same_text(python, command, finished_run):
    arguments = "generate", finished_run, "--prompt", "the cat", "--temperature", 0
    assert python("-m", "tokenloom", *arguments).stdout == command(*arguments)[1] != ""
