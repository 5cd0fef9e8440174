import json
import sys

import numpy as np
import pytest
from helpers import public_data

from tokenloom.actions import ActionCodec
from tokenloom.actions.fit import tolerances


@pytest.fixture
def data(tmp_path):
    paths = np.random.default_rng(0).normal(size=(6, 50, 3)).cumsum(axis=1) * [1, 100, 0]
    np.save(tmp_path / "arm.npy", paths)
    return tmp_path / "arm.npy"


def test_fit_needs_no_settings_and_says_what_it_assumed(data, tmp_path, command, caplog):
    status, out, _ = command("codec", "fit", data, "--out", tmp_path / "codec", "--json")
    report, codec, paths = json.loads(out), ActionCodec.load(tmp_path / "codec"), np.load(data)
    assert status == 0 and (report["episodes"], report["frames"]) == (6, 300)
    assert report["constant"] == [{"space": "vector3", "columns": [2]}]
    assert "3 plain absolute columns" in caplog.text
    bounds = codec.spaces[0].components[0].tolerance
    assert bounds[:2] == pytest.approx(0.005 * np.ptp(paths, axis=(0, 1))[:2], rel=0.05)
    ids = codec.encode(paths[0, :30], current_state=paths[0, 0])
    assert (abs(codec.decode(ids, current_state=paths[0, 0]) - paths[0, :30]) <= bounds).all()


def test_a_glitch_does_not_coarsen_a_tolerance(monkeypatch):
    monkeypatch.setattr(tolerances, "_SAMPLE_NUMBERS", 4000)
    episodes = np.random.default_rng(0).uniform(0, 1, (50, 200, 1))
    episodes[3, 8] = 1000
    assert tolerances.default_tolerances(episodes) == pytest.approx([0.005], rel=0.05)


def test_another_codec_is_replaced_only_on_request(data, tmp_path, command):
    fit = "codec", "fit", data, "--out", tmp_path / "codec", "--vocab-size", 64
    assert command(*fit)[0] == command(*fit)[0] == 0
    status, _, error = command(*fit, "--tolerance", 2)
    assert status == 2 and "another codec" in error
    assert command(*fit, "--tolerance", 2, "--overwrite")[0] == 0
    assert ActionCodec.load(tmp_path / "codec").spaces[0].components[0].tolerance == 2


def test_report_prints_and_plots(data, tmp_path, command, monkeypatch):
    _, fitted, _ = command("codec", "fit", data, "--out", tmp_path / "codec", "--vocab-size", 64, "--order", 2)
    assert command("codec", "report", tmp_path / "codec")[1] == fitted
    status, out, _ = command("codec", "report", tmp_path / "codec", data)
    assert status == 0 and "worst error" in out
    assert (tmp_path / "codec/codec-motion.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, error = command("codec", "report", tmp_path / "codec", data, "--plot", tmp_path / "a.png")
    assert status == 2 and 'pip install "tokenloom[plot]"' in error


def test_a_space_of_another_width_is_refused_by_episode(data, tmp_path, command):
    status, _, error = command("codec", "fit", data, "--out", tmp_path / "codec", "--space", "libero")
    assert status == 2 and "arm.npy" in error and "(frames, 7)" in error
    assert not (tmp_path / "codec").exists()


def test_a_lerobot_folder(tmp_path, command):
    _, out, _ = command("codec", "fit", public_data("robot/cr5-lerobot-v30"), "--out", tmp_path, "--json")
    assert (json.loads(out)["episodes"], json.loads(out)["frames"]) == (12, 2733)
