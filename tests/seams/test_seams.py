"""A new task, or a new model family, is one module and one registry line.

The tests make exactly that change to a copy of the package, and use the copy through its command.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import metrics, outcome

import tokenloom

ADDITIONS = {
    "toy_task.py": ("tasks", "TASKS = {", '"sums": "tokenloom.tasks.toy_task:Sums",'),
    "toy_family.py": ("models", "MODEL_FAMILIES = {", '"bag": "tokenloom.models.toy_family:BagFamily",'),
}


@pytest.fixture
def extended(tmp_path):
    """Gives the function that adds one module to a copy of tokenloom, and returns a runner of Python with that copy."""

    def extend(module):
        folder, table, line = ADDITIONS[module]
        package = shutil.copytree(Path(tokenloom.__file__).parent, tmp_path / "site/tokenloom")
        shutil.copy(Path(__file__).with_name(module), package / folder)
        registry = package / "core/registry.py"
        registry.write_text(registry.read_text().replace(table, f"{table}\n    {line}"))

        def python(*commands, then=""):
            """Run each `tokenloom` command and then some code, in one process. Returns the lines that they print."""
            code = [
                "import tokenloom",
                "from tokenloom.cli.main import run",
                *(f"assert run({command.split()!r}) == 0" for command in commands),
                then,
            ]
            environment = os.environ | {"PYTHONPATH": str(package.parent)}
            arguments = [sys.executable, "-c", "\n".join(code)]
            done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout.splitlines()

        return python

    return extend


def test_a_toy_task_is_recognized_trains_resumes_and_loads(extended, tmp_path):
    (tmp_path / "digits.sums").write_text("".join(f"{a} {b}\n" for a in range(3) for b in range(3)) * 10)
    train = (
        "train --data.path digits.sums --device cpu --model.layers 1 --model.width 32 --optimizer.lr 0.01"
        " --train.steps 150 --train.batch-size 16 --train.micro-batch-size 8"
    )
    *_, summary, evaluation, sums = extended("toy_task.py")(
        f"{train} --out whole --workers 1",
        f"{train} --out resumed --workers 1 --stop-at 145",
        "train --out resumed --workers 2 --device cpu",
        "inspect resumed --json",
        "eval resumed --json",
        then="add = tokenloom.load('resumed'); print(add(0, 1), add(2, 2), add(1, 2))",
    )
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    assert "model/operation.txt" in outcome(tmp_path / "whole")[1]
    assert metrics(tmp_path / "whole")[-1]["accuracy"] == 1 and sums == "1 4 3"
    assert json.loads(summary)["model"]["context"] == 2
    assert json.loads(evaluation)["loss"] == pytest.approx(metrics(tmp_path / "whole")[-1]["val_loss"], rel=1e-3)


def test_a_toy_family_trains_resumes_loads_and_takes_lora(extended, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefg" * 200)
    train = "train --data.path text.txt --device cpu --train.batch-size 8 --train.micro-batch-size 4"
    fresh = f"{train} --model.kind bag --tokenizer.kind char --train.steps 150"
    *_, summary, texts = extended("toy_family.py")(
        f"{fresh} --out whole --workers 1",
        f"{fresh} --out resumed --workers 1 --stop-at 145",
        "train --out resumed --workers 2 --device cpu",
        f"{train} --init resumed --lora.rank 2 --train.steps 2 --out lora --workers 1",
        "export resumed exported",
        "inspect resumed --json",
        then="print(*(tokenloom.load(m).generate('bc', max_tokens=5, temperature=0) for m in ('exported', 'lora')))",
    )
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")
    assert json.loads(summary)["model"]["kind"] == "bag" and json.loads(summary)["parameters"] == 64 * (9 + 130)
    assert texts == "defga defga"
