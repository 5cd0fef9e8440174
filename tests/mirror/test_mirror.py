"""A mirrored run survives the loss of its folder, and nothing that is done to the mirror loses work."""

import json
import re
import shlex
import shutil
import threading
from pathlib import Path

import pytest
from helpers import contents, flags, flip_byte, metrics, outcome, saved_steps, tiny
from mirrors import Disk, leftovers, mirrored_steps
from processes import wait_until
from robots import reaching, tiny_policy

from tokenloom import InputError, find_checkpoint, load, train
from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.mirror import background
from tokenloom.checkpoint.mirror.format import Mirror
from tokenloom.checkpoint.mirror.upload import Uploader
from tokenloom.core.errors import TokenloomError
from tokenloom.storage.records import read_record, write_record
from tokenloom.storage.remote import Remote, RemoteError
from tokenloom.storage.run_folder import RunFolder

OFTEN = {"checkpoint.every": 1, "checkpoint.keep": 2}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(background, "_FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def launch(tmp_path, corpus, mirror):
    """Trains in the folder `name`, which stands for a machine, and gives that folder."""

    def call(name, changes=None, **own):
        train(tiny(tmp_path / name, corpus, OFTEN | {"checkpoint.mirror": mirror} | (changes or {})), **own)
        return tmp_path / name

    return call


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("stopped")
    train(tiny(folder / "first", corpus, OFTEN | {"checkpoint.mirror": folder / "mirror", "stop_at": 6}))
    return folder


@pytest.fixture
def first(stopped_run, tmp_path):
    """The folder of a run that was stopped at step 6 of 8. Its best is step 4, and `mirror` holds it."""
    shutil.copytree(stopped_run, tmp_path, dirs_exist_ok=True)
    return tmp_path / "first"


def starts(run):
    return [json.loads(line)["step"] for line in (run / "launches.jsonl").read_text().splitlines()]


def latest_update(mirror):
    return mirror / Mirror(str(mirror)).read().latest.folder


def mirrored_file(mirror, step, name):
    (path,) = mirror.glob(f"*/checkpoints/step-{step:08d}/{name}")
    return path


def before_each(monkeypatch, method, hook):
    original = getattr(Remote, method)
    monkeypatch.setattr(Remote, method, lambda self, *arguments: hook(*arguments) or original(self, *arguments))


def test_an_empty_folder_goes_on_from_the_mirror(first, launch, mirror, finished_run):
    assert mirrored_steps(mirror) == saved_steps(first) == [4, 5, 6]
    second = launch("second")
    assert starts(second) == [0, 6] and outcome(second) == outcome(finished_run)
    assert mirrored_steps(mirror) == saved_steps(second) and not leftovers(mirror)


def test_the_mirror_alone_gives_the_settings(first, mirror, tmp_path, command, finished_run):
    assert command("train", "--out", tmp_path / "new", "--workers", 1, "--checkpoint.mirror", mirror.as_uri())[0] == 0
    assert starts(tmp_path / "new") == [0, 6] and outcome(tmp_path / "new") == outcome(finished_run)
    assert "--out" in command("train", "--checkpoint.mirror", mirror)[2]  # The mirrored run's own is not taken.


@pytest.mark.parametrize("kind", ["bpe", pytest.param("policy", marks=pytest.mark.slow)])
def test_the_store_is_written_again_with_the_same_tokens(kind, tmp_path, corpus, mirror):
    def config(name, changes):
        changes = changes | {"train.steps": 4, "checkpoint.mirror": mirror}
        if kind == "policy":
            return tiny_policy(tmp_path / name, episodes, changes)
        return tiny(tmp_path / name, corpus, changes | {"tokenizer.kind": "bpe"})

    episodes = reaching(tmp_path / "reach.jsonl", 4)
    train(config("first", {"stop_at": 2}))
    train(config("second", {}))
    train(config("first", {}).override({"checkpoint.mirror": ""}))
    assert starts(tmp_path / "second") == [0, 2] and outcome(tmp_path / "second") == outcome(tmp_path / "first")
    assert not list(mirror.rglob("*.tokens"))


def test_download_gives_a_model_and_changes_nothing(first, mirror, tmp_path, command):
    before = contents(mirror)
    assert command("download", mirror, tmp_path / "copy")[0] == 0
    assert outcome(tmp_path / "copy") == outcome(first) and contents(mirror) == before
    assert load(tmp_path / "copy")
    status, _, error = command("download", tmp_path / "nothing", tmp_path / "other")
    assert status == 2 and "no mirrored checkpoint" in error and not (tmp_path / "other").exists()


def test_download_keeps_the_finished_model_of_a_run_that_is_being_extended(launch, mirror, tmp_path, command, caplog):
    finished = find_checkpoint(launch("short", {"train.steps": 10}) / "checkpoints")
    launch("extended", {"train.steps": 20, "stop_at": 9})
    for _ in range(2):
        assert command("download", mirror, tmp_path / "copy")[1].startswith("At step 9 of 20, unfinished")
        (aside,) = (tmp_path / "copy/superseded").iterdir()
    assert find_checkpoint(aside / "checkpoints").files == finished.files and str(aside) in caplog.text
    assert command("export", aside, tmp_path / "model")[0] == 0


def test_the_advice_on_a_changed_setting_works_on_a_new_machine(first, mirror, tmp_path, corpus, command):
    changes = OFTEN | {"train.batch_size": 4}
    changed = flags(tmp_path / "new", corpus, changes | {"checkpoint.mirror": mirror})
    error = command(*changed)[2]
    assert f"The mirror {mirror} holds a run that differs" in error and "--resume-from" not in error
    assert command(*shlex.split(error.rpartition("tokenloom ")[2]))[0] == 0
    parent = re.search(r"--resume-from (\S+)", command(*changed)[2])[1]
    assert command(*flags(tmp_path / "branch", corpus, changes | {"resume_from": parent}))[0] == 0


def test_a_bucket_without_its_scheme_draws_a_warning(launch, mirror, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    launch("first", {"stop_at": 1})
    assert "on this machine" not in caplog.text and f"--checkpoint.mirror {mirror}" in caplog.text
    launch("second", {"stop_at": 1, "checkpoint.mirror": "my-bucket/run"})
    assert f"the folder {tmp_path}/my-bucket/run on this machine" in caplog.text


def test_a_mirror_is_added_to_a_finished_run(finished_run, tmp_path, mirror, command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert command("train", "--out", run, "--workers", 1, "--checkpoint.mirror", mirror)[0] == 0
    assert mirrored_steps(mirror) == saved_steps(run)


def test_a_relative_path_is_stored_whole(launch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = launch("run", {"checkpoint.mirror": "near", "stop_at": 1})
    assert f'mirror = "{tmp_path / "near"}"' in (run / "config.toml").read_text()


def test_leaving_the_mirror_out_is_pointed_out(first, launch, caplog):
    launch("first", {"checkpoint.mirror": None})
    assert "had a mirror, and now has none" in caplog.text


def test_a_stale_folder_catches_up(first, launch):
    launch("second", {"stop_at": 7})
    assert starts(launch("first")) == [0, 6, 7]


def test_a_stale_folder_takes_the_weight_changes_that_were_added_elsewhere(launch, corpus, command):
    plain = {"data.mix": [{"path": corpus}, {"path": corpus}]}
    changed = {"data.mix": [{"path": corpus}, {"path": corpus, "weight_changes": [{"step": 5, "weight": 0}]}]}
    stale = launch("stale", plain | {"stop_at": 2})
    launch("second", changed | {"stop_at": 4})
    assert command("train", "--out", stale, "--workers", 1)[0] == 0
    assert outcome(stale) == outcome(launch("planned", changed | {"checkpoint.mirror": None}))


def test_a_mirror_inside_the_data_is_not_data(launch, corpus, tmp_path, finished_run):
    shutil.copy(corpus, tmp_path)
    launch("run", {"data.path": tmp_path, "stop_at": 2})
    assert outcome(launch("run", {"data.path": tmp_path})) == outcome(finished_run)


def test_a_run_is_recognized_without_its_record(first, launch, mirror):
    (first / "mirror.json").write_text("{")
    launch("first")
    assert mirrored_steps(mirror)[-1] == 8


def test_an_extension_rewrites_steps_and_outranks_the_shorter_run(launch, mirror, tmp_path, command):
    longer = {"train.steps": 20}
    short = launch("short", {"train.steps": 10})
    last = find_checkpoint(short / "checkpoints")
    launch("extended", longer | {"stop_at": 9})
    assert mirrored_steps(mirror)[-1] == 9
    assert [copy.holds(last) for copy in Mirror(str(mirror)).read().latest.superseded] == [True]

    # This folder is at a later step than the mirror, but of the earlier history, and has the earlier settings.
    assert command("train", "--out", short, "--workers", 1)[0] == 0
    assert starts(short) == [0, 7, 9]
    assert outcome(short) == outcome(launch("planned", longer | {"checkpoint.mirror": None}))
    assert find_checkpoint(short / "superseded/step-00000010/checkpoints").files == last.files
    assert mirrored_file(mirror, 10, "manifest.json").is_file() and not leftovers(mirror)


def test_a_rewind_that_the_mirror_missed_is_not_undone(first, launch, mirror):
    launch("first", {"checkpoint.resume": "step:4", "stop_at": 5, "checkpoint.mirror": ""})
    assert starts(launch("first")) == [0, 4, 5] and mirrored_steps(mirror)[-1] == 8


def test_two_different_extensions_are_not_mixed(first, launch, mirror):
    launch("second", {"train.steps": 12, "stop_at": 7})
    launch("first", {"train.steps": 16, "stop_at": 8, "checkpoint.mirror": ""})
    before = contents(mirror)
    with pytest.raises(InputError, match="in another way"):
        launch("first", {"train.steps": 16})
    assert contents(mirror) == before


def test_another_run_is_refused(first, launch, mirror, finished_run, tmp_path):
    before = contents(mirror)
    with pytest.raises(InputError, match=r"(?s)train.seed: 0 -> 1.*another --checkpoint.mirror"):
        launch("new", {"train.seed": 1})
    assert not (tmp_path / "new").exists()
    shutil.copytree(finished_run, tmp_path / "other")
    with pytest.raises(InputError, match="holds another run"):
        launch("other")
    assert contents(mirror) == before


def test_other_files_are_refused(launch, mirror, tmp_path):
    (mirror / "photos").mkdir(parents=True)
    (mirror / "photos/cat.jpg").write_text("cat")
    with pytest.raises(InputError, match=r"holds other files \(photos/cat.jpg\)"):
        launch("run")
    with pytest.raises(InputError, match="one inside the other"):
        launch("run", {"checkpoint.mirror": tmp_path / "run/mirror"})
    assert list(contents(mirror)) == [mirror / "photos/cat.jpg"] and not (tmp_path / "run").exists()


def test_a_branch_does_not_take_its_parents_mirror(first, stopped_run, mirror, tmp_path, command):
    branch = "train", "--resume-from", first, "--workers", 1, "--stop-at", 7
    before = contents(mirror), contents(stopped_run / "mirror")
    assert command(*branch, "--out", tmp_path / "branch")[0] == 0
    assert "\nmirror =" not in (tmp_path / "branch/config.toml").read_text()
    status, _, error = command(*branch, "--out", tmp_path / "other", "--checkpoint.mirror", mirror)
    assert status == 2 and "of its own" in error
    assert (contents(mirror), contents(stopped_run / "mirror")) == before

    own = "--checkpoint.mirror", tmp_path / "own"
    assert command(*branch, "--out", tmp_path / "mirrored", *own)[0] == 0
    shutil.rmtree(first)  # A new machine lacks the parent.
    assert command(*branch, "--out", tmp_path / "moved", *own)[0] == 0
    assert outcome(tmp_path / "moved") == outcome(tmp_path / "branch")


def test_a_branch_that_began_in_its_decay_is_extended_from_its_mirror(first, launch, tmp_path):
    branch = {"resume_from": first, "checkpoint.mirror": tmp_path / "own", "optimizer.lr": 0.001}
    longer = branch | {"train.steps": 12}
    launch("branch", branch)
    planned = launch("planned", longer | {"checkpoint.mirror": None})
    shutil.rmtree(first)
    launch("moved", longer | {"stop_at": 7})
    assert outcome(launch("last", longer)) == outcome(planned) and starts(tmp_path / "last") == [6, 6, 7]
    assert not leftovers(tmp_path / "own")


def test_a_dry_run_reads_the_mirror_and_writes_nothing(first, launch, corpus, mirror, tmp_path, command):
    launch("first", {"checkpoint.mirror": "", "stop_at": 7})
    before = contents(tmp_path)
    for out, step in ((tmp_path / "new", 6), (first, 7)):
        status, shown, _ = command(*flags(out, corpus, {"checkpoint.mirror": mirror}), "--dry-run")
        assert status == 0 and f"after step {step}" in shown
    assert command(*flags(tmp_path / "new", corpus, {"checkpoint.mirror": tmp_path / "empty"}), "--dry-run")[0] == 0
    assert contents(tmp_path) == before and not (tmp_path / "empty").exists()


@pytest.mark.parametrize(
    ("name", "damage"), [("model/model.safetensors", flip_byte), ("manifest.json", Path.unlink)], ids=["bit", "partial"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, first, launch, mirror, finished_run, caplog):
    damage(mirrored_file(mirror, 6, name))
    assert starts(launch("second", {"stop_at": 6})) == [0, 5] and "Passing over that checkpoint" in caplog.text
    third = launch("third")  # The second machine has replaced the damaged copy.
    assert starts(third) == [0, 5, 6] and outcome(third) == outcome(finished_run)


@pytest.mark.parametrize("name", ["index.json", "metrics.jsonl", "config.toml"])
def test_a_damaged_update_gives_way_to_the_one_before(name, first, launch, mirror, finished_run, caplog):
    launch("first", {"stop_at": 6})  # So both updates hold step 6.
    flip_byte(latest_update(mirror) / name)
    second = launch("second")
    assert starts(second) == [0, 6] and outcome(second) == outcome(finished_run)
    assert "Passing over that update" in caplog.text


@pytest.mark.parametrize("name", ["index.json", "model.safetensors"])
def test_a_mirror_with_nothing_intact_is_not_started_over(name, first, launch, mirror, tmp_path):
    for path in mirror.rglob(name):
        flip_byte(path)
    before = contents(mirror)
    with pytest.raises(InputError, match=r"damaged.*was not changed"):
        launch("second")
    assert contents(mirror) == before and not (tmp_path / "second").exists()


def test_a_damaged_local_checkpoint_is_not_uploaded(first, launch, tmp_path, caplog):
    flip_byte(first / "checkpoints/step-00000005/model/model.safetensors")
    launch("first", {"checkpoint.mirror": tmp_path / "new", "stop_at": 6})
    assert mirrored_steps(tmp_path / "new") == [4, 6] and "is not uploaded" in caplog.text


@pytest.mark.parametrize("name", ["../../../../../escaped", "{tmp_path}/escaped", "model\\..\\escaped"])
def test_no_name_in_an_index_leads_outside(name, first, launch, mirror, tmp_path, monkeypatch):
    name, written = name.format(tmp_path=tmp_path), []
    for path in mirror.rglob("index.json"):
        record = read_record(path, "mirror", 1)
        for copy in record["checkpoints"]:
            copy["sizes"][name] = 1
        write_record(path, "mirror", 1, record)
    # Object storage takes any key, so its listing may well agree with the index.
    keys = {f"{path.relative_to(mirror)}/{name}": 1 for path in mirror.glob("*/checkpoints/*")}
    sizes = Remote.sizes
    monkeypatch.setattr(Remote, "sizes", lambda *arguments: sizes(*arguments) | keys)
    before_each(monkeypatch, "download", lambda _, target: written.append(target))
    with pytest.raises(InputError, match="damaged"):
        launch("second")
    assert written and not [path for path in written if "escaped" in path.name]


def test_a_newer_format_is_refused(first, launch, mirror):
    write_record(latest_update(mirror) / "index.json", "mirror", 99, {})
    with pytest.raises(InputError, match=f"{mirror}.*Upgrade tokenloom"):
        launch("second")


def test_a_download_that_was_cut_goes_on(first, launch, monkeypatch, finished_run, tmp_path):
    def cut(name, _):
        if "step-00000005/state" in name:
            raise RemoteError("cut")

    with monkeypatch.context() as patch:
        before_each(patch, "download", cut)
        with pytest.raises(TokenloomError, match="nothing was started"):
            launch("second")
    assert not saved_steps(tmp_path / "second")
    names = []
    before_each(monkeypatch, "download", lambda name, _: names.append(name))
    second = launch("second")
    assert starts(second) == [0, 6] and outcome(second) == outcome(finished_run)
    assert not [name for name in names if "step-00000006" in name]


def test_an_unreachable_mirror_stops_only_a_launch_that_has_nothing(launch, tmp_path, caplog, command):
    disk = Disk(tmp_path)
    there = {"checkpoint.mirror": f"{disk.url}/run"}
    launch("first", there | {"stop_at": 2})
    disk.cut()
    with pytest.raises(TokenloomError, match="nothing was started"):
        launch("second", there)
    assert not (tmp_path / "second").exists()

    run = launch("first", there)
    assert len(metrics(run)) == 8 and "is NOT complete" in caplog.text
    disk.mend()
    advice = caplog.text.rpartition("complete the mirror with: tokenloom ")[2].splitlines()[0]
    assert command(*advice.split(), "--workers", 1)[0] == 0
    assert mirrored_steps(there["checkpoint.mirror"]) == saved_steps(run)


def test_an_outage_is_reported_and_retried(launch, tmp_path, caplog):
    disk = Disk(tmp_path)

    def weather(context):
        if context.step == 2:
            wait_until(lambda: mirrored_steps(disk.url) == [1])
            disk.cut()
        if context.step == 5:
            wait_until(lambda: "was not updated" in caplog.text)
            disk.mend()
            wait_until(lambda: mirrored_steps(disk.url)[-1] == 4)  # No new checkpoint is needed to set it off.

    run = launch("run", {"checkpoint.mirror": disk.url}, callbacks=[weather])
    assert caplog.text.count("was not updated") == caplog.text.count("works again") == 1
    assert mirrored_steps(disk.url) == saved_steps(run) and not leftovers(disk.url)


def test_a_slow_link_skips_checkpoints_and_outlasts_pruning(launch, mirror, monkeypatch, tmp_path, caplog):
    is_held, is_released, sent = threading.Event(), threading.Event(), []

    def hold(_, name):
        sent.append(name)
        if "step-00000001" in name:
            is_held.set()
            assert is_released.wait(60)

    def watch(context):
        if context.step == 2:
            assert is_held.wait(60)
        if context.step == 8:
            wait_until(lambda: saved_steps(tmp_path / "run") == [4, 6, 7])
            is_released.set()
            wait_until(lambda: mirrored_steps(mirror) == [4, 6, 7])

    before_each(monkeypatch, "upload", hold)
    launch("run", callbacks=[watch])
    manifests = [int(name.split("/")[2][5:]) for name in sent if name.endswith("manifest.json")]
    assert manifests == [1, 7, 6, 4, 8] and "not updated" not in caplog.text
    assert [name for name in sent if "step-00000001" in name][-1].endswith("manifest.json")


def test_the_last_wait_is_bounded(first, launch, mirror, monkeypatch, caplog):
    is_released = threading.Event()

    def hang(*_):
        is_released.wait(60)
        raise RemoteError("gone")

    before_each(monkeypatch, "upload", hang)
    launch("first", {"checkpoint.mirror_wait_seconds": 0.05})
    is_released.set()
    assert "is NOT complete: the time ran out" in caplog.text and mirrored_steps(mirror)[-1] == 6


def test_a_whole_checkpoint_is_there_at_every_moment(first, launch, mirror, monkeypatch):
    (junk := mirror / "launch-000001-00000000/checkpoints/step-00000007/model/model.json").parent.mkdir(parents=True)
    junk.write_text("half")
    (mirror / "notes.txt").write_text("not ours")
    seen = []
    for method in ("upload", "delete"):
        before_each(monkeypatch, method, lambda *_: seen.append(max(mirrored_steps(mirror), default=0)))
    launch("first", {"checkpoint.keep": 1})
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (6, 8)
    assert leftovers(mirror) == ["notes.txt"] and not (mirror / "launch-000001-00000000").exists()


def test_an_old_machine_that_wakes_up_takes_nothing_back(first, launch, mirror, monkeypatch, finished_run, caplog):
    """The first machine freezes in an upload, and thaws when a second one has finished the run."""
    is_frozen, is_thawed = threading.Event(), threading.Event()

    def freeze(_, name):
        if "step-00000007" in name and not is_frozen.is_set():
            is_frozen.set()
            assert is_thawed.wait(60)

    before_each(monkeypatch, "upload", freeze)
    finish = background.BackgroundUpload.finish

    def finish_after_another(self):
        monkeypatch.setattr(background.BackgroundUpload, "finish", finish)
        assert is_frozen.wait(60)
        launch("second")
        is_thawed.set()
        finish(self)

    monkeypatch.setattr(background.BackgroundUpload, "finish", finish_after_another)
    launch("first", {"stop_at": 7})
    assert "is further than this run folder" in caplog.text and mirrored_steps(mirror)[-1] == 8
    third = launch("third")
    assert outcome(third) == outcome(finished_run) and not leftovers(mirror)


def test_a_listing_that_an_update_overtook_is_made_again(first, mirror, monkeypatch):
    whole = Remote(str(mirror)).sizes()
    listings = iter([{name: size for name, size in whole.items() if "step-00000006" not in name}, whole])
    monkeypatch.setattr(Remote, "sizes", lambda *_: next(listings))
    assert mirrored_steps(mirror) == [4, 5, 6]


def test_the_machine_that_is_furthest_takes_the_mirror_back(first, launch, mirror, caplog):
    def intrude(context):
        if context.step == 8:
            wait_until(lambda: mirrored_steps(mirror)[-1] == 7 and not leftovers(mirror))
            launch("second", {"stop_at": 7})

    launch("first", callbacks=[intrude])
    assert "Another machine writes" in caplog.text and mirrored_steps(mirror)[-1] == 8


def test_the_upload_that_a_later_launch_has_begun_is_no_leftover(first, mirror):
    uploader = Uploader(RunFolder(first), CheckpointConfig(mirror=str(mirror)), frozenset())
    uploader.update(list, lambda: False)
    earlier, later = (mirror / f"launch-{n:06d}-0123abcd/checkpoints/step-00000007/part" for n in (1, 9))
    for path in (earlier, later):
        path.parent.mkdir(parents=True)
        path.write_text("half")
    uploader.update(list, lambda: False)
    assert later.exists() and not earlier.exists()


def test_a_run_that_has_a_mirror_of_its_own_is_refused_by_another(first, launch, mirror, tmp_path):
    launch("other", {"checkpoint.mirror": tmp_path / "own", "stop_at": 2})
    with pytest.raises(InputError, match="holds another run"):
        launch("other")
