"""Runs on a store that `tokenloom data prepare` wrote."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import contents, flags, flip_byte, metrics, outcome, saved_steps, sentences, tiny, write_jsonl
from looking import seeing, write_views
from pretrained import from_base, save_tiny
from robots import reaching, tiny_policy

from tokenloom import InputError, TrainConfig, evaluate, load, prepare_data, train, write_report
from tokenloom.cli.main import run
from tokenloom.data import store as store_module
from tokenloom.data.store import Store
from tokenloom.trainer.dry_run import dry_run
from tokenloom.trainer.show_data import show_files, show_stored

BRIEF = {"train.steps": 2, "schedule.warmup_steps": 0, "samples.tokens": 0}


def on_store(out, store, changes=None):
    """The settings of `tiny`, without those that a store decides."""
    return tiny(out, store, {"tokenizer.kind": None} | (changes or {}))


def test_runs_share_a_store_and_get_the_bytes_of_their_own(tmp_path, corpus, finished_run, capsys):
    store = tmp_path / "store"
    assert run(["data", "prepare", "--data.path", str(corpus), "--tokenizer.kind", "char", "--out", str(store)]) == 0
    assert f"--data.path {store}" in capsys.readouterr().out
    before = contents(store)

    assert "Time:" in dry_run(on_store(tmp_path / "run", store))
    assert run(flags(tmp_path / "run", store, {"stop_at": 4})) == 0
    train(on_store(tmp_path / "branch", store, {"resume_from": str(tmp_path / "run")}))
    assert run(["train", "--out", str(tmp_path / "run"), "--workers", "1"]) == 0

    assert outcome(tmp_path / "run") == outcome(finished_run)
    assert outcome(tmp_path / "branch")[:2] == outcome(finished_run)[:2]
    assert not list(tmp_path.glob("*/data")) and contents(store) == before
    assert evaluate(tmp_path / "run") == evaluate(finished_run) == evaluate(finished_run, store)
    assert (
        show_stored(tmp_path / "run", "train", 2)["examples"][0]["ids"]
        == show_stored(store, "train", 2)["examples"][0]["ids"]
    )


def test_a_moved_or_changed_store_is_named_and_the_model_loads_without_it(tmp_path, store, corpus, finished_run):
    here, there, out = shutil.copytree(store, tmp_path / "here"), tmp_path / "there", tmp_path / "run"
    train(on_store(out, here, {"stop_at": 4}))
    here.rename(there)
    for use in (lambda: train(on_store(out, here)), lambda: evaluate(out)):
        with pytest.raises(InputError, match=f"token store {here}, which has moved"):
            use()
    assert load(out).generate("the", max_tokens=3, seed=0) and write_report(out, tmp_path / "report.html").exists()

    prepare_data(tiny(here, write_jsonl(tmp_path / "other.jsonl", sentences(80, seed=1))))
    with pytest.raises(InputError, match=f"data has changed: .* in the token store {here}"):
        train(on_store(out, here))
    train(on_store(out, there))
    assert outcome(out) == outcome(finished_run)


def test_a_run_that_is_told_its_stores_new_place_keeps_its_other_settings(tmp_path, corpus, caplog):
    def mixture(out, path, weights, changes):
        mix = [{"path": str(path), "name": name, "weight": weight} for name, weight in zip("ab", weights, strict=True)]
        return tiny(tmp_path / out, None, {"data.mix": mix} | changes)

    store = prepare_data(mixture("store", corpus, [1, 1], {}))
    before = contents(store)
    prepare_data(mixture("store", corpus, [1, 9], {}))
    assert "keeps the settings that it has" in caplog.text and contents(store) == before
    first = train(mixture("run", store, [1, 2], {"train.seed": 4, "checkpoint.keep_every": 1, "stop_at": 5})).config
    moved = store.rename(tmp_path / "moved")
    assert run(["train", "--out", str(tmp_path / "run"), "--data.path", str(moved), "--workers", "1"]) == 0
    assert saved_steps(tmp_path / "run") == list(range(1, 9))
    assert TrainConfig.from_toml(tmp_path / "run/config.toml").data == first.data.map_paths(lambda _: str(moved))


def test_a_run_may_go_from_files_to_a_store_and_lend_its_own(tmp_path, store, corpus, finished_run):
    train(tiny(tmp_path / "run", corpus, {"stop_at": 2}))
    train(on_store(tmp_path / "run", store, {"stop_at": 4}))
    train(on_store(tmp_path / "run", finished_run / "data"))
    assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.parametrize(
    "change",
    [
        {"data.validation": 0.3},
        {"tokenizer.kind": "byte"},
        {"data.column": "body"},
        {"data.validation_path": "val.txt"},
    ],
)
def test_what_shaped_a_store_cannot_be_changed_by_a_run(tmp_path, store, change):
    with pytest.raises(InputError, match=f"was prepared with {next(iter(change))} "):
        train(on_store(tmp_path / "run", store, change))
    assert not (tmp_path / "run").exists()


def test_a_branch_takes_the_split_of_its_new_store(tmp_path, corpus, finished_run):
    other = prepare_data(tiny(tmp_path / "other", corpus, {"data.validation": 0.3}))
    branch = train(on_store(tmp_path / "run", other, {"resume_from": str(finished_run), "train.steps": 9}))
    assert branch.config.data.validation == 0.3


def test_preparing_again_keeps_a_store_and_never_replaces_another(tmp_path, store, corpus, caplog):
    before = contents(copy := shutil.copytree(store, tmp_path / "store"))
    prepare_data(tiny(copy, corpus))
    assert "is whole" in caplog.text and "Tokenizing" not in caplog.text
    with pytest.raises(InputError, match="other files or settings"):
        prepare_data(tiny(copy, corpus, {"tokenizer.kind": "byte"}))
    assert contents(copy) == before
    with pytest.raises(InputError, match="holds other files"):
        prepare_data(tiny(tmp_path, corpus))
    with pytest.raises(InputError, match="does not exist"):
        prepare_data(tiny(tmp_path / "new", tmp_path / "absent.txt"))
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_mixture_trains_alike_from_files_one_store_and_several(tmp_path, corpus, store):
    verse = write_jsonl(tmp_path / "verse.jsonl", sentences(60, seed=1))
    shared = BRIEF | {"tokenizer.path": str(store), "data.validation": 0.1}

    def mixture(out, *sources):
        mix = [{"path": str(path), "name": name, "weight": weight} for path, name, weight in sources]
        return on_store(tmp_path / out, None, shared | {"data.mix": mix})

    train(mixture("files", (corpus, "prose", 3), (verse, "verse", 1)))
    both = prepare_data(mixture("both", (corpus, "prose", 3), (verse, "verse", 1)))
    train(on_store(tmp_path / "one", both, BRIEF))
    backwards = prepare_data(mixture("backwards", (verse, "verse", 1), (corpus, "prose", 1)))
    train(mixture("several", (store, "prose", 3), (backwards, "verse", 1)))
    assert outcome(tmp_path / "one") == outcome(tmp_path / "several") == outcome(tmp_path / "files")
    assert "val_loss/verse" in metrics(tmp_path / "several")[-1]
    assert evaluate(tmp_path / "several") == evaluate(tmp_path / "files")

    bytes_store = prepare_data(tiny(tmp_path / "bytes", verse, {"tokenizer.kind": "byte"}))
    for second, problem in [(verse, "both a token store and"), (bytes_store, "different tokenizers"), (both, "`name`")]:
        with pytest.raises(InputError, match=problem):
            train(mixture("refused", (store, "prose", 3), (second, "other", 1)))


def test_chats_keep_the_template_and_the_tokens_that_they_were_prepared_with(tmp_path, chats, store, caplog):
    base = from_base(save_tiny(tmp_path / "base")) | BRIEF | {"lora.rank": 2}
    formatted = base | {"tokenizer.chat_template": "default", "tokenizer.special_tokens": ["<|new|>"]}
    train(tiny(tmp_path / "files", chats, formatted))
    prepared = prepare_data(tiny(tmp_path / "store", chats, formatted))
    caplog.clear()
    train(tiny(tmp_path / "run", prepared, base | {"stop_at": 1}))
    assert "replaces the model's own" in caplog.text and "'mood'" in caplog.text
    train(tiny(tmp_path / "run", prepared, formatted))
    assert outcome(tmp_path / "run")[:2] == outcome(tmp_path / "files")[:2]

    (tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    with pytest.raises(InputError, match="another chat template"):
        train(tiny(tmp_path / "new", prepared, base | {"tokenizer.chat_template": str(tmp_path / "other.jinja")}))
    with pytest.raises(InputError, match="another tokenizer"):
        train(tiny(tmp_path / "new", store, base))


def test_a_policy_trains_on_a_store_with_its_frames(tmp_path, caplog):
    views = write_views(tmp_path / "views.npz")
    train(seeing(tmp_path / "files", views, BRIEF))
    store = prepare_data(seeing(tmp_path / "store", views))
    prepare_data(seeing(store, views))
    assert "is whole" in caplog.text
    views.unlink()
    bare = {
        name: section
        for name, section in vars(seeing(tmp_path / "run", store, BRIEF)).items()
        if name not in ("robot", "policy", "vision", "data")
    }
    train(TrainConfig(**bare).override({"data.path": store}))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "files")
    assert not (tmp_path / "run/frames").exists() and evaluate(tmp_path / "run") == evaluate(tmp_path / "files")
    assert "There is no plot" not in write_report(tmp_path / "run", tmp_path / "report.html").read_text()


def test_a_fine_tuned_policy_keeps_its_codec_and_its_limits(tmp_path):
    episodes, more = reaching(tmp_path / "a.jsonl"), reaching(tmp_path / "b.jsonl", 16)
    store = prepare_data(tiny_policy(tmp_path / "store", episodes))
    train(tiny_policy(tmp_path / "base", store, BRIEF | {"robot.high": [0.25]}))
    tuning = BRIEF | {"init": str(tmp_path / "base")}
    for unfit in (store, prepare_data(tiny_policy(tmp_path / "refitted", more))):  # The first lacks only the limit.
        with pytest.raises(InputError, match="with that policy as --init"):
            train(tiny_policy(tmp_path / "tuned", unfit, tuning))
    train(tiny_policy(tmp_path / "tuned", prepare_data(tiny_policy(tmp_path / "widened", more, tuning)), tuning))
    train(tiny_policy(tmp_path / "files", more, tuning))
    assert outcome(tmp_path / "tuned") == outcome(tmp_path / "files")
    assert json.dumps([0.25]) in json.dumps(Store.open(tmp_path / "widened").record["policy"])


def test_a_limit_that_a_run_was_given_outlasts_that_of_its_store(tmp_path):
    store = prepare_data(tiny_policy(tmp_path / "store", reaching(tmp_path / "a.jsonl"), {"robot.high": [0.9]}))
    assert train(tiny_policy(tmp_path / "run", store, {"stop_at": 1})).config.robot.high == (0.9,)
    train(tiny_policy(tmp_path / "run", store, {"stop_at": 2, "robot.high": [0.25]}))
    assert train(tiny_policy(tmp_path / "run", store, {"stop_at": 3})).config.robot.high == (0.25,)


def test_a_store_inside_the_data_is_not_data(tmp_path, corpus, store):
    shutil.copy(corpus, tmp_path)
    for _ in range(2):
        prepared = prepare_data(tiny(tmp_path / "store", tmp_path))
    assert Store.open(prepared).fingerprint == Store.open(store).fingerprint
    assert show_files(on_store(None, prepared), "train", 1)["kind"] == "text"


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["lost", "emptied"])
def test_a_store_without_its_record_is_not_read_as_files(tmp_path, store, corpus, damage):
    copy = shutil.copytree(store, tmp_path / "store")
    damage(copy / "store.json")
    with pytest.raises(InputError, match=r"not finished|damaged"):
        train(tiny(tmp_path / "run", copy))
    assert Store.open(prepare_data(tiny(copy, corpus))).fingerprint == Store.open(store).fingerprint


def test_a_store_is_not_read_as_validation_files(tmp_path, store, corpus):
    with pytest.raises(InputError, match=r"is a token store.*tokenloom eval"):
        train(tiny(tmp_path / "run", corpus, {"data.validation_path": store}))


def test_a_lent_mixture_is_not_trained_on_without_its_weights(tmp_path, corpus):
    lender = tiny(tmp_path / "lender", None, BRIEF | {"data.mix": [{"path": corpus}, {"path": corpus, "weight": 3}]})
    train(lender)
    (tmp_path / "lender/config.toml").write_text("")
    with pytest.raises(InputError, match="do not list its 2 sources"):
        train(on_store(tmp_path / "run", tmp_path / "lender/data"))
    train(lender)
    assert train(on_store(tmp_path / "run", tmp_path / "lender/data", BRIEF)).config.data.mix[1].weight == 3


def test_a_launch_verifies_a_store_once_and_the_next_notices_a_change(tmp_path, store, monkeypatch):
    copy, verified, verify = shutil.copytree(store, tmp_path / "store"), [], store_module.verify_checksums
    monkeypatch.setattr(store_module, "verify_checksums", lambda *given: verified.append(verify(*given)))
    train(on_store(tmp_path / "run", copy, BRIEF))
    assert len(verified) == 1
    flip_byte(copy / "0.train.tokens")
    with pytest.raises(InputError, match="is damaged"):
        train(on_store(tmp_path / "other", copy, BRIEF))
    assert not (tmp_path / "other/config.toml").exists()
