"""A run whose own files are damaged, lie on another disk, or change under a reader."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from helpers import contents, flags, flip_byte, metrics, outcome, saved_steps, tiny
from robots import reaching, tiny_policy

from tokenloom import InputError, evaluate, export, find_checkpoint, load, load_artifact, save_checkpoint, train
from tokenloom.checkpoint import format, locate
from tokenloom.checkpoint.recovery import run_settings
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.storage.run_folder import RunFolder


@pytest.fixture
def run(finished_run, tmp_path):
    """It has the checkpoints of steps 4, 6 and 8."""
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="module")
def halfway(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("halfway") / "run"
    train(tiny(out, corpus, {"stop_at": 5}))
    return out


@pytest.fixture
def stopped(halfway, tmp_path):
    """It has the checkpoints of steps 4 and 5."""
    return shutil.copytree(halfway, tmp_path / "stopped")


@pytest.fixture
def other_disk():
    """Linux has another file system there. Elsewhere, only the link is tested."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield Path(folder)


def link_away(path, folder):
    target = Path(shutil.move(path, folder))
    path.symlink_to(os.path.relpath(target, path.parent))
    return target


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/step-00000005", "metrics.jsonl"])
def test_a_link_to_an_absent_disk_is_refused(stopped, corpus, finished_run, tmp_path, name):
    (disk := tmp_path / "disk").mkdir()
    link_away(stopped / name, disk)
    disk.rename(tmp_path / "unmounted")
    before = contents(stopped)
    with pytest.raises(InputError, match=f"{name} links to .*disk.*Mount that disk"):
        train(tiny(stopped, corpus))
    assert contents(stopped) == before
    if name == "checkpoints":
        with pytest.raises(InputError, match="Mount that disk"):
            load(stopped)
    (tmp_path / "unmounted").rename(disk)
    train(tiny(stopped, corpus))
    assert outcome(stopped) == outcome(finished_run)


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda path: flip_byte(path / "model/model.safetensors")])
def test_a_run_that_has_lost_every_checkpoint_keeps_its_log(stopped, corpus, finished_run, caplog, lose):
    log = (stopped / "metrics.jsonl").read_bytes()
    for path in list(stopped.glob("checkpoints/*")):
        lose(path)
    train(tiny(stopped, corpus))
    assert (stopped / "earlier-metrics.jsonl").read_bytes() == log and "kept as earlier-metrics.jsonl" in caplog.text
    assert outcome(stopped) == outcome(finished_run)


def test_pruning_a_linked_checkpoint_removes_only_the_link(stopped, corpus, finished_run, other_disk):
    archived = link_away(stopped / "checkpoints/step-00000005", other_disk)
    (stopped / "checkpoints/.step-00000001.old.partial").symlink_to(archived)  # An earlier release left such links.
    before = contents(archived)
    train(tiny(stopped, corpus, {"checkpoint.resume": "step:5", "stop_at": 6}))
    train(tiny(stopped, corpus, {"checkpoint.keep": 1}))
    assert outcome(stopped) == outcome(finished_run) and contents(archived) == before
    assert 5 not in saved_steps(stopped) and not list(stopped.glob("checkpoints/.*"))


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/step-00000008", "superseded"])
def test_a_run_with_a_part_on_another_disk_can_be_extended(run, corpus, finished_run, other_disk, name):
    (run / "superseded").mkdir()
    link_away(run / name, other_disk)
    assert train(tiny(run, corpus, {"train.steps": 12})).step == 12
    assert outcome(run / "superseded/step-00000008") == outcome(finished_run)
    assert metrics(run)[6] != metrics(finished_run)[6] or metrics(run)[7] != metrics(finished_run)[7]


def test_a_new_run_may_be_given_another_disk(tmp_path, corpus, other_disk):
    (tmp_path / "checkpoints").symlink_to(other_disk)
    train(tiny(tmp_path, corpus, {"stop_at": 1}))
    assert find_checkpoint(other_disk).step == 1


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut": lambda path: path.write_text(path.read_text().partition("[optimizer]")[0][:-20]),
    "overwritten": lambda path: path.write_bytes(b"\xfe\x81 [junk"),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("name", ["config.toml", "run.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_settings_come_back_from_the_checkpoint(stopped, finished_run, command, caplog, name, damage):
    intact = (stopped / name).read_text()
    DAMAGE[damage](stopped / name)
    before = contents(stopped)
    assert json.loads(command("inspect", stopped, "--json")[1])["step"] == 5
    assert str(stopped / name) in caplog.text and contents(stopped) == before
    caplog.clear()
    assert command("train", "--out", stopped, "--workers", 1)[0] == 0
    assert str(stopped / name) in caplog.text and outcome(stopped) == outcome(finished_run)
    assert (stopped / name).read_text().splitlines()[1:] == intact.splitlines()[1:]  # The first line has its path.
    assert contents(stopped).get(stopped / f"damaged-{name}") == before.get(stopped / name)


def test_every_reader_goes_on_with_damaged_settings(run, finished_run, command, tmp_path):
    for name in ("config.toml", "run.json"):
        DAMAGE["zeroed"](run / name)
    for words in (["generate", "--seed", 1, "--max-tokens", 5], ["eval"], ["data", "show", "--json"]):
        assert command(*words, run)[:2] == command(*words, finished_run)[:2]
    assert (
        command("report", run, "--out", tmp_path / "r.html")[0] == 0 and "8 of 8" in (tmp_path / "r.html").read_text()
    )
    assert command("export", run, tmp_path / "out")[0] == 0


def test_a_policy_with_damaged_settings_acts_as_it_was_told(tmp_path, caplog):
    config = tiny_policy(tmp_path / "run", reaching(tmp_path / "reach.jsonl", 4))
    train(config.override({"stop_at": 1, "policy.temperature": 0.25}))
    DAMAGE["zeroed"](tmp_path / "run/config.toml")
    assert load(tmp_path / "run").temperature == 0.25 and "config.toml is damaged" in caplog.text


def test_a_launch_may_leave_out_a_setting_that_the_checkpoint_has(tmp_path, corpus, caplog):
    train(tiny(tmp_path, corpus, {"tracking.project": "books"}))
    train(tiny(tmp_path, corpus, {"checkpoint.deploy": "step:6"}))
    assert locate.locate(tmp_path).checkpoint.step == 6 and "damaged" not in caplog.text


def test_a_launch_that_is_refused_leaves_damaged_settings_alone(stopped, corpus):
    DAMAGE["zeroed"](stopped / "config.toml")
    before = contents(stopped)
    with pytest.raises(InputError, match="Nothing was changed"):
        train(tiny(stopped, corpus, {"train.seed": 1}))
    assert contents(stopped) == before


def test_settings_that_are_cut_anywhere_are_noticed(tmp_path, corpus):
    train(tiny(tmp_path, corpus, {"stop_at": 1}))
    folder = RunFolder(tmp_path)
    text, whole = folder.config.read_text(), run_settings(folder)
    for length in [*range(12), *range(12, len(text), 23), *range(len(text) - 60, len(text))]:
        folder.config.write_text(text[:length])
        assert run_settings(folder) == whole, length


@pytest.mark.parametrize(
    ("typo", "message"), [("steps = 20k", "in quotes"), ("stepz = 20", "Did you mean train.steps")]
)
def test_a_typo_in_edited_settings_is_refused_and_not_discarded(stopped, finished_run, command, typo, message):
    config = stopped / "config.toml"
    config.write_text(config.read_text().replace("\nsteps = 8", f"\n{typo}"))
    before = contents(stopped)
    status, _, error = command("train", "--out", stopped)
    assert status == 2 and message in error and "or delete it" in error and contents(stopped) == before
    config.unlink()
    assert command("train", "--out", stopped, "--workers", 1)[0] == 0 and outcome(stopped) == outcome(finished_run)


def test_short_settings_of_a_users_own_are_no_damage(run, caplog):
    (run / "config.toml").write_text('[checkpoint]\ndeploy = "step:6"')
    assert locate.locate(run).checkpoint.step == 6 and not caplog.text


def test_the_checkpoints_of_a_users_own_loop_do_not_make_a_run(tmp_path, corpus, finished_run, command):
    save_checkpoint(tmp_path / "checkpoints", 1, load(finished_run).model)
    (tmp_path / "run.json").write_text("mine")
    before = contents(tmp_path)
    assert "is not a tokenloom run" in command(*flags(tmp_path, corpus))[2] and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("kept", "message"),
    [([0, 1], "3 of the steps from 3 to 5"), ([0, 2, 3, 4], "1 of the steps from 2 to 5"), ([], "5 of the steps")],
)
def test_a_gap_in_the_log_is_announced(stopped, corpus, command, caplog, kept, message):
    lines = (stopped / "metrics.jsonl").read_text().splitlines(keepends=True)
    (stopped / "metrics.jsonl").write_text("".join(lines[n] for n in kept) + lines[-1][:20])
    train(tiny(stopped, corpus, {"stop_at": 6}))
    assert message in caplog.text
    for words in (["inspect"], ["report", "--out", stopped / "report.html"]):
        caplog.clear()
        assert command(*words, stopped)[0] == 0 and message.removesuffix("5") in caplog.text


@pytest.mark.parametrize("start", ["branch", "skip"])
def test_a_log_that_begins_late_has_no_gap(tmp_path, corpus, halfway, caplog, start):
    for stop_at, batch in [(6, 2), (8, 7), (8, 7)]:
        changes = {"resume_from": halfway} if start == "branch" else {"train.start_batch": batch}
        train(tiny(tmp_path, corpus, changes | {"stop_at": stop_at}))
    assert metrics(tmp_path)[0]["step"] > 1 and "metrics.jsonl" not in caplog.text


def after_call(monkeypatch, owner, name, action):
    """Do `action` once, when `owner.name` first returns."""
    real, pending = getattr(owner, name), [action]

    def call(*arguments):
        result = real(*arguments)
        if pending:
            pending.pop()()
        return result

    monkeypatch.setattr(owner, name, call)


@pytest.fixture
def trainer_moves_on(stopped, finished_run):
    """What a trainer with `keep = 1` does next."""

    def save_and_prune():
        shutil.copytree(finished_run / "checkpoints/step-00000008", stopped / "checkpoints/step-00000008")
        for step in (4, 5):
            shutil.rmtree(stopped / f"checkpoints/step-{step:08d}")

    return save_and_prune


MOMENTS = {
    "verifying": (format, "confine"),
    "opening": (format, "verify_checksums"),
    "loading": (locate.Located, "check_size"),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("words", [["generate", "--seed", 1, "--max-tokens", 9], ["export"]], ids=lambda w: w[0])
def test_a_reader_takes_the_next_checkpoint_if_its_own_is_pruned(
    stopped, finished_run, trainer_moves_on, command, monkeypatch, tmp_path, caplog, moment, words
):
    def result(run):
        out = [tmp_path / "exports" / run.name] if words == ["export"] else []
        status, text, _ = command(words[0], run, *out, *words[1:])
        return status, (out[0] / "model.safetensors").read_bytes() if out else text

    after_call(monkeypatch, *MOMENTS[moment], trainer_moves_on)
    assert result(stopped) == result(finished_run) and saved_steps(stopped) == [8]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_listing_that_is_overtaken_by_pruning_starts_again(stopped, trainer_moves_on, monkeypatch):
    after_call(monkeypatch, format, "read_record", trainer_moves_on)
    checkpoints, broken = format.scan(stopped / "checkpoints")
    assert [checkpoint.step for checkpoint in checkpoints] == [8] and not broken


def test_a_checkpoint_that_was_named_is_not_replaced(stopped, trainer_moves_on, monkeypatch, tmp_path):
    after_call(monkeypatch, *MOMENTS["loading"], trainer_moves_on)
    with pytest.raises(InputError, match="step-00000005"):
        export(stopped / "checkpoints/step-00000005", tmp_path / "out")


def test_only_a_failure_on_the_pruned_checkpoint_is_tried_again(stopped, trainer_moves_on):
    @retry_if_pruned
    def read():
        locate.locate(stopped)
        trainer_moves_on()
        raise InputError("The data is empty.")

    with pytest.raises(InputError, match="The data is empty"):
        read()


@pytest.mark.parametrize(
    "read", [evaluate, lambda run: load_artifact(run).model.state_dict()], ids=["eval", "artifact"]
)
def test_evaluating_takes_the_next_checkpoint_too(stopped, finished_run, trainer_moves_on, monkeypatch, read):
    after_call(monkeypatch, *MOMENTS["loading"], trainer_moves_on)
    assert str(read(stopped)) == str(read(finished_run)) and saved_steps(stopped) == [8]


@pytest.mark.parametrize("earlier_calls", [0, 1], ids=["preparing", "loading"])
def test_init_takes_the_next_checkpoint_too(
    stopped, finished_run, corpus, trainer_moves_on, monkeypatch, tmp_path, earlier_calls
):
    def later():
        after_call(monkeypatch, *MOMENTS["loading"], trainer_moves_on)

    after_call(monkeypatch, *MOMENTS["loading"], later if earlier_calls else trainer_moves_on)
    for name, base in {"late": stopped, "final": finished_run}.items():
        train(tiny(tmp_path / name, corpus, {"init": base, "stop_at": 1}))
    assert outcome(tmp_path / "late") == outcome(tmp_path / "final")
