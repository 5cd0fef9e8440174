import json
import random
import shutil
import sys
import time

import pytest
import torch
from helpers import flags, metrics, outcome, tiny

from tokenloom import train
from tokenloom.storage.run_folder import RunFolder, read_log
from tokenloom.trainer.logging import launches
from tokenloom.trainer.logging.trackers import TensorBoard


class Recorder:
    def __init__(self):
        self.calls = []

    def start(self, config, step):
        self.calls.append(f"start {step}")

    def log(self, metrics):
        self.calls.append(metrics["step"])

    def close(self):
        self.calls.append("close")


class Meddler(Recorder):
    def log(self, metrics):
        super().log(metrics)
        metrics.clear()
        torch.manual_seed(random.getrandbits(32))
        raise ConnectionError("no route")

    def close(self):
        sys.exit(1)


class Unready(Recorder):
    def start(self, config, step):
        raise PermissionError("not logged in")


def crash_and_extend(out, corpus, changes):
    """Three launches: one dies at step 5, one redoes that step and finishes, and one goes back to step 6."""

    def crash(context):
        if context.step == 5:
            raise RuntimeError("crash")

    with pytest.raises(RuntimeError, match="crash"):
        train(tiny(out, corpus, changes), callbacks=[crash])
    train(tiny(out, corpus, changes))
    train(tiny(out, corpus, changes | {"train.steps": 12}))


def test_own_trackers_follow_each_launch(tmp_path, corpus):
    tracker = Recorder()
    for stop in (2, 4, 4):
        train(tiny(tmp_path, corpus, {"stop_at": stop}), trackers=[tracker])
    assert tracker.calls == ["start 0", 1, 2, "close", "start 2", 3, 4, "close"]


def test_failing_trackers_warn_once_and_change_nothing(tmp_path, corpus, finished_run, caplog):
    meddler, unready, sound = trackers = Meddler(), Unready(), Recorder()
    train(tiny(tmp_path, corpus), trackers=trackers)
    assert outcome(tmp_path) == outcome(finished_run)
    assert meddler.calls == sound.calls[:-1] == ["start 0", *range(1, 9)] and not unready.calls
    assert [caplog.text.count(f"The tracker {name}") for name in ("Meddler", "Unready")] == [1, 1]


@pytest.mark.parametrize("name, value", [("tensorboard", "true"), ("wandb", "offline")])
def test_a_missing_extra_is_named_before_any_work(tmp_path, corpus, command, monkeypatch, name, value):
    monkeypatch.setitem(sys.modules, name, None)
    status, _, error = command(*flags(tmp_path / "run", corpus, {f"tracking.{name}": value}))
    assert status == 2 and name in error and '"tokenloom[track]"' in error and not (tmp_path / "run").exists()


def test_tensorboard_shows_one_curve(tmp_path, corpus):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    crash_and_extend(tmp_path, corpus, {"tracking.tensorboard": True})
    events, lines = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload(), metrics(tmp_path)
    for name in ("loss", "lr", "val_loss"):
        expected = [(line["step"], pytest.approx(line[name])) for line in lines if name in line]
        assert [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(name)] == expected
    assert [event.step for event in events.Tensors("samples")] == [4, 8, 12]
    logged = map(json.loads, (tmp_path / "launches.jsonl").read_text().splitlines())
    assert [(launch["step"], launch["reached"]) for launch in logged] == [(0, 0), (4, 5), (6, 8)]


def tensorboard_losses(folder):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    events = reader.EventAccumulator(str(folder)).Reload()
    return [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors("loss")]


def test_tensorboard_has_each_step_on_disk_before_the_next(tmp_path, monkeypatch):
    records = pytest.importorskip("tensorboard.summary.writer.record_writer").RecordWriter
    tracker, pending, write = TensorBoard(), [], records.write
    tracker.start(tiny(tmp_path), 0)
    # A disk that takes nothing until it is flushed, so that the test cannot pass by winning a race.
    monkeypatch.setattr(records, "write", lambda self, record: pending.append(record))
    monkeypatch.setattr(records, "flush", lambda self: [write(self, pending.pop(0)) for _ in list(pending)])
    for step in (1, 2, 3):
        tracker.log({"step": step, "loss": 0.5})
    after_a_kill = shutil.copytree(tmp_path / "tensorboard", tmp_path / "killed")
    tracker.close()
    assert tensorboard_losses(after_a_kill) == [(1, 0.5), (2, 0.5), (3, 0.5)]


def test_tensorboard_reads_launches_in_order_when_clocks_differ(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    for launch, clock in enumerate([1.8e9, 1.9e9, 1.7e9, 1.6e9]):
        monkeypatch.setattr(time, "time", lambda clock=clock: clock)
        tracker = TensorBoard()
        tracker.start(tiny(tmp_path), launch)
        for step in (launch + 1, launch + 2):  # The next launch redoes the second step.
            tracker.log({"step": step, "loss": launch})
        tracker.close()
    assert tensorboard_losses(tmp_path / "tensorboard") == [(1, 0), (2, 1), (3, 2), (4, 3), (5, 3)]


def test_a_launch_records_its_wall_time_when_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(launches, "monotonic", iter([0.0, 100.0, 112.34]).__next__)
    folder = RunFolder(tmp_path)
    launches.record_launch(folder, 0, 1, "cpu")  # This one is killed.
    record_wall_time = launches.record_launch(folder, 4, 1, "cpu")
    record_wall_time()
    assert [(line["step"], line.get("seconds")) for line, _ in read_log(folder.launches)] == [(0, None), (4, 12.3)]


def test_tracking_may_begin_on_resuming_and_only_worker_0_tracks(tmp_path, corpus, finished_run):
    pytest.importorskip("tensorboard")
    train(tiny(tmp_path, corpus, {"stop_at": 3}))
    assert not (tmp_path / "tensorboard").exists() and not (tmp_path / "wandb").exists()
    train(tiny(tmp_path, corpus, {"tracking.tensorboard": True, "workers": 2}))
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    assert outcome(tmp_path) == outcome(finished_run)


def wandb_rows(path):
    """The history in a file of W&B's: a 7-byte header, then blocks of 32 kB with LevelDB's log records."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(raw):
        size, kind = int.from_bytes(raw[place + 4 : place + 6], "little"), raw[place + 6]
        pending += raw[place + 7 : place + 7 + size]
        place += 7 + size
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):  # A whole record, or its last piece.
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_wandb_offline_is_one_run_that_drops_no_step(tmp_path, corpus, monkeypatch, request, caplog):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    request.addfinalizer(pytest.importorskip("wandb").teardown)
    out = tmp_path / "run"
    crash_and_extend(out, corpus, {"tracking.wandb": "offline"})
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert "The tracker" not in caplog.text
    assert [file.name for file in files] == [f"run-{(out / 'wandb/id').read_text()}.wandb"] * 3
    rows = sorted((row for file in files for row in wandb_rows(file)), key=lambda row: row["_step"])
    assert [row["_step"] for row in rows] == list(range(1, 16))
    assert {row["step"]: row["loss"] for row in rows} == {line["step"]: line["loss"] for line in metrics(out)}
    assert [row["step"] for row in rows if "samples" in row] == [4, 8, 8, 12]


def test_a_finished_launch_has_its_wall_time(finished_run):
    assert [line["seconds"] >= 0 for line, _ in read_log(finished_run / "launches.jsonl")] == [True]
