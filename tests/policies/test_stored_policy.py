"""The policy's part of a stored record, and the robot's files of a token store."""

import copy
import shutil
import subprocess
import sys

import pytest

from tokenloom.core.errors import DamagedError
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.robot.processor import Processor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda policy: policy["settings"].pop("history"), "history"),
        (lambda policy: policy["settings"].update(execute=None), "execute"),
        (lambda policy: policy["robots"][0]["settings"].update(max_speed=1), "Unknown setting .*max_speed"),
        (lambda policy: policy["robots"][0]["settings"].update(low=[float("inf")]), "low must be finite"),
        (lambda policy: policy["robots"][0]["settings"].update(angles=["x"]), "disagree"),
        (lambda policy: policy["robots"][0]["settings"].pop("name"), "disagree"),
        (lambda policy: policy["robots"][0].update(matching=[0]), "disagree"),
        (lambda policy: policy["statistics"].clear(), "disagree"),
    ],
)
def test_a_changed_record_is_refused(policy_run, change, message):
    policy = copy.deepcopy(Store.open(policy_run / "data").record["policy"])
    change(policy)
    with pytest.raises(DamagedError, match=message):
        Processor.read(policy_run / "data", policy)


@pytest.mark.parametrize(("name", "content"), [("0.tasks", b"[1]"), ("0.tasks", b"["), ("0.frames", bytes(8))])
def test_a_changed_file_is_named(policy_run, tmp_path, name, content):
    folder = shutil.copytree(policy_run / "data", tmp_path / "data")
    (folder / name).write_bytes(content)
    with pytest.raises(DamagedError, match=name):
        RobotDataset(Store.open(folder), "train")[0]


def test_a_summary_needs_neither_torch_nor_numba(policy_run):
    script = """
import json, sys
from tokenloom.robot.record import PolicySummary
from tokenloom.storage.records import parse_record
summary = parse_record(json.load(open("store.json"))["policy"], PolicySummary, "store.json")
print(summary.settings.horizon, summary.robots[0].settings.name, {"torch", "numba"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=policy_run / "data", capture_output=True, text=True)
    assert result.stdout == "6 robot0 set()\n", result.stderr
