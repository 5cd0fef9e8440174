"""Choosing and checking cameras, and decoding their frames once."""

import base64
import io
import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
from footage import CAMERA, numbers_in, painted, write_lerobot, write_video
from helpers import contents, flip_byte, outcome, public_data
from looking import seeing
from PIL import Image
from robots import tiny_policy

from tokenloom import InputError, evaluate, load, train
from tokenloom.actions import read_episodes
from tokenloom.data.robot.cameras import cache
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.robot.modalities.images import prepare
from tokenloom.trainer.dry_run import dry_run

WRIST = "observation.images.wrist"
QUICK = {"train.steps": 4, "vision.size": 32, "data.validation": 0.3}


@pytest.fixture
def videos(tmp_path):
    write_lerobot(tmp_path / "set", version="v2.1", cameras=(CAMERA, WRIST))
    return tmp_path / "set"


@pytest.fixture
def decoded(monkeypatch):
    """The clips that are decoded, as they are."""
    clips, decode = [], cache._decode

    def counted(track, clip):
        clips.append((clip.key, clip.first))
        yield from decode(track, clip)

    monkeypatch.setattr(cache, "_decode", counted)
    return clips


def video_of(root, episode, camera=CAMERA):
    return root / f"videos/chunk-000/{camera}/episode_{episode:06d}.mp4"


def test_each_example_has_the_frames_of_its_own_rows(videos, tmp_path):
    """The first frames wait, and are trimmed. The pictures must not slip against the actions for that."""
    import pyarrow.parquet

    for path in videos.glob("data/*/*.parquet"):
        rows = pyarrow.parquet.read_table(path).to_pylist()
        for row in rows[:6]:
            row["action"] = row["observation.state"] = [0.0, 0.0]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    train(seeing(tmp_path / "run", videos, QUICK | {"vision.history": 2}))
    states = np.concatenate([episode.states for episode in read_episodes(videos)])
    datasets = [RobotDataset(Store.open(tmp_path / "run/data"), split) for split in ("train", "validation")]
    observations = [each.sample(index).observation for each in datasets for index in range(len(each))]
    assert 20 < len(observations) < len(states)
    for observation in observations:
        top, wrist = map(numbers_in, observation.images)
        assert np.array_equal(states[top], observation.states) and wrist == [1000 + number for number in top]


def test_without_the_flag_a_warning_names_it(videos, tmp_path, caplog):
    train(tiny_policy(tmp_path / "run", videos, {"train.steps": 2}))
    assert f"({CAMERA}, {WRIST}) are not used. --data.cameras all" in caplog.text
    assert not (tmp_path / "run/frames").exists() and load(tmp_path / "run").cameras == {}
    with pytest.raises(InputError, match="trained without cameras"):
        train(seeing(tmp_path / "run", videos))
    with pytest.raises(InputError, match=r"Give --data\.cameras all"):
        train(tiny_policy(tmp_path / "other", videos, {"vision.size": 32}))


def test_cameras_are_chosen_by_key_or_short_name(videos, tmp_path, caplog):
    train(seeing(tmp_path / "run", videos, QUICK | {"data.cameras": ["wrist"]}))
    assert list(load(tmp_path / "run").cameras) == [WRIST] and f"not used: {CAMERA}" in caplog.text
    with pytest.raises(InputError, match="has no camera 'side'"):
        train(seeing(tmp_path / "other", videos, {"data.cameras": ["side"]}))


def test_a_resume_decodes_only_what_is_lost_or_damaged(videos, tmp_path, decoded):
    train(seeing(tmp_path / "whole", videos, QUICK))
    run = tmp_path / "run"
    train(seeing(run, videos, QUICK | {"stop_at": 1}))
    decoded.clear()
    train(seeing(run, videos.rename(tmp_path / "moved"), QUICK | {"stop_at": 2}))
    assert decoded == []
    flip_byte(next(run.glob("frames/*.pixels")), 0)
    train(seeing(run, tmp_path / "moved", QUICK | {"stop_at": 3}))
    assert [first for _, first in decoded] == [0]
    for pixels in run.glob("frames/*.pixels"):
        pixels.write_bytes(bytes(pixels.stat().st_size))
    with pytest.raises(InputError, match="has damaged frames of"):
        evaluate(run)
    shutil.rmtree(run / "frames")
    with pytest.raises(InputError, match="`tokenloom train` command again"):
        evaluate(run)
    train(seeing(run, tmp_path / "moved", QUICK))
    assert outcome(run) == outcome(tmp_path / "whole") and evaluate(run).loss > 0


def test_an_interrupted_decode_goes_on_where_it_stopped(videos, tmp_path, decoded, monkeypatch):
    decode = cache._decode

    def interrupted(track, clip):
        if clip.key == WRIST and clip.first:
            raise KeyboardInterrupt
        yield from decode(track, clip)

    (run := tmp_path / "run").mkdir()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "_decode", interrupted)
        train(seeing(run, videos, QUICK))
    for log in run.glob("frames/*.jsonl"):
        log.write_text(log.read_text() + '\n{"first": 14, "chec')
    decoded.clear()
    train(seeing(run, videos, QUICK))
    assert sorted(decoded) == [(WRIST, 14), (WRIST, 23)]
    decoded.clear()
    train(seeing(run, videos, QUICK))
    assert decoded == []
    train(seeing(tmp_path / "whole", videos, QUICK))
    assert outcome(run) == outcome(tmp_path / "whole")


def test_a_copied_video_is_the_same_data_and_a_changed_one_is_not(videos, tmp_path, decoded):
    run, video = tmp_path / "run", video_of(videos, 1)
    train(seeing(run, videos, QUICK | {"stop_at": 1}))
    os.utime(video, (1, 1))
    decoded.clear()
    train(seeing(run, videos, QUICK | {"stop_at": 2}))
    assert len(list(run.glob("frames/*.pixels"))) == 2 and decoded == [(CAMERA, 14)]
    with pytest.raises(InputError, match="trained with another size, crop"):
        train(seeing(run, videos, QUICK | {"vision.size": 20}))
    assert len(decoded) == 1
    before = contents(run / "frames") | contents(run / "data")
    write_video(video, painted(np.arange(500, 509)))
    with pytest.raises(InputError, match="the data has changed"):
        train(seeing(run, videos, QUICK))
    assert before.items() <= contents(run).items()


def test_leaving_an_episode_out_does_not_decode_the_others_again(videos, tmp_path, decoded):
    (run := tmp_path / "run").mkdir()
    with pytest.raises(InputError, match="context must be at least"):
        train(seeing(run, videos, QUICK | {"model.context": 2}))
    decoded.clear()
    train(seeing(run, videos, QUICK | {"data.exclude_episodes": [0]}))
    assert decoded == [] and len(list(run.glob("frames/*.pixels"))) == 2
    train(seeing(tmp_path / "whole", videos, QUICK | {"data.exclude_episodes": [0]}))
    assert outcome(run) == outcome(tmp_path / "whole")


def test_damaged_frames_of_an_earlier_choice_of_episodes_are_not_copied(videos, tmp_path, decoded):
    (run := tmp_path / "run").mkdir()
    with pytest.raises(InputError, match="context must be at least"):
        train(seeing(run, videos, QUICK | {"model.context": 2}))
    damaged = next(run.glob("frames/*.pixels"))
    flip_byte(damaged, -1)
    decoded.clear()
    with pytest.raises(InputError, match="context must be at least"):
        train(seeing(run, videos, QUICK | {"model.context": 2, "data.exclude_episodes": [0]}))
    assert len(decoded) == 1


def test_broken_videos_are_all_named_with_their_episodes(videos, tmp_path):
    video_of(videos, 0).unlink()
    video_of(videos, 2, WRIST).write_bytes(video_of(videos, 2, WRIST).read_bytes()[:900])
    with pytest.raises(InputError, match=rf"(?s)episode 0, camera '{CAMERA}'.*episode 2, camera '{WRIST}'.*exclude-ep"):
        train(seeing(tmp_path / "run", videos, QUICK))
    train(seeing(tmp_path / "run", videos, QUICK | {"data.exclude_episodes": [0, 2], "data.validation": 0}))


def test_a_black_video_and_a_camera_without_files_are_named(videos, tmp_path, caplog):
    write_video(video_of(videos, 1), np.zeros((9, 32, 48, 3), np.uint8))
    shutil.rmtree(video_of(videos, 0, WRIST).parent)
    train(seeing(tmp_path / "run", videos, QUICK))
    assert re.search(r"1 episode\(s\) have black frames .*\n.*episode 1: 9 of 9 frames", caplog.text)
    assert f"'{WRIST}', has no pictures in any episode" in caplog.text
    assert list(load(tmp_path / "run").cameras) == [CAMERA]
    with pytest.raises(InputError, match=f"camera '{WRIST}'"):
        train(seeing(tmp_path / "named", videos, {"data.cameras": ["top", "wrist"]}))


def test_too_little_disk_space_is_refused_before_decoding(videos, tmp_path, decoded, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"smaller --vision\.size"):
        train(seeing(tmp_path / "run", videos, QUICK))
    assert decoded == []


def test_a_dry_run_gives_the_disk_space_and_decodes_only_a_sample(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(cache, "_SAMPLED_FRAMES", 30)
    write_lerobot(tmp_path / "set", [10] * 12)
    config = seeing(tmp_path / "run", tmp_path / "set", QUICK | {"vision.size": "100x100"})
    assert "takes 3.6 MB of disk space" in dry_run(config) and len(decoded) == 3
    train(config.override({"stop_at": 2}))
    assert next(tmp_path.glob("run/frames/*.pixels")).stat().st_size == 3_600_000
    before = contents(tmp_path / "run")
    assert "after step 2" in dry_run(config) and contents(tmp_path / "run") == before


def test_the_page_shows_frames_as_the_policy_sees_them(videos, tmp_path, command):
    flags = "--data.cameras", "top", "--vision.rotate", 180, "--vision.channels", "bgr", "--vision.shift", 0.125
    status, out, _ = command("data", "show", "--data.path", videos, *flags, "--json", "--html", tmp_path / "a.html")
    assert status == 0 and json.loads(out)["used_cameras"][0]["rotate"] == 180
    page = (tmp_path / "a.html").read_text()
    shown = [
        np.array(Image.open(io.BytesIO(base64.b64decode(png)))) for png in re.findall('png;base64,([^"]+)" alt', page)
    ]
    assert len(shown) == 18 and "img-src data:" in page
    for episode in read_episodes(videos):
        expected = episode.images(CAMERA)[-1, ::-1, ::-1, ::-1][4:-4, 6:-6]
        assert any(np.array_equal(picture, expected) for picture in shown)


@pytest.mark.parametrize("name", ["g1-video-v30", "g1-images-v30", "gr1-video-v20", "droid-video-json"])
def test_real_sets_train_on_every_camera_with_no_other_setting(name, tmp_path, command):
    path = public_data(f"cameras/{name}")
    status, _, error = command(
        "train", "--data.path", path, "--data.cameras", "all", "--out", tmp_path, "--stop-at", 1, "--workers", 1
    )
    assert status == 0, error
    dataset, policy = RobotDataset(Store.open(tmp_path / "data"), "train"), load(tmp_path)
    episode = next(read_episodes(path))
    images = {camera: episode.images(camera)[5] for camera in policy.cameras}
    assert len(images) == (3 if name.startswith("droid") else 1)
    for camera, pixels in zip(dataset.processor.vision.cameras, dataset.pixels[0], strict=True):
        assert (pixels == prepare(camera, images[camera.name])).all(axis=(1, 2, 3)).any()
    policy.reset(task=episode.task, command=episode.actions[4])
    assert np.isfinite(policy.act({"state": episode.states[5], "images": images})).all()


def test_a_missing_extra_is_not_blamed_on_the_episodes(tmp_path, videos, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r'^[^\n]*pip install "tokenloom\[cameras\]"$'):
        train(seeing(tmp_path / "run", videos))
