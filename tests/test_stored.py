"""What a release stored opens, whole, in every later one."""

import json
import shutil

import pytest
import stored_additions
from helpers import contents
from stored import BASE, FIXTURES, results

from tokenloom import InputError, evaluate, load
from tokenloom.actions import ActionCodec
from tokenloom.storage.records import write_record


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("version-*")))
def fixtures(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "fixtures"))
    return tmp_path / "fixtures"


def assert_as_recorded(folder, found):
    for name, recorded in json.loads((folder / "results.json").read_text()).items():
        assert found[name] == pytest.approx(recorded, abs=2e-4), name  # Other processors round otherwise.


def test_fixtures_give_their_recorded_results(fixtures):
    assert_as_recorded(fixtures, results())


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("additions-*")))
def test_the_further_fixtures_give_their_recorded_results(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "fixtures"))
    assert_as_recorded(FIXTURES / name, stored_additions.results())


@pytest.mark.parametrize(
    ("record", "use"),
    [
        ("gpt/run.json", lambda: load("gpt")),
        ("gpt/data/store.json", lambda: evaluate("gpt")),
        (f"{BASE}/manifest.json", lambda: load("gpt")),
        ("lora/checkpoints/step-00000004/model/model.json", lambda: load("lora/checkpoints/step-00000004/model")),
        ("policy/checkpoints/step-00000004/model/model.json", lambda: load("policy/checkpoints/step-00000004/model")),
        ("codec/codec.json", lambda: ActionCodec.load("codec")),
    ],
)
def test_a_newer_version_is_refused_clearly(record, use, fixtures):
    kind = json.loads((fixtures / record).read_text())["format"].removeprefix("tokenloom.")
    write_record(fixtures / record, kind, 99, {"unheard of": 1})
    with pytest.raises(InputError, match=f"{kind} format 99.*Upgrade tokenloom"):
        use()


@pytest.mark.parametrize("name", ["gpt", "lora"])
def test_a_run_that_saved_nothing_goes_on_with_its_store(name, fixtures, command):
    shutil.rmtree(fixtures / name / "checkpoints")
    store = contents(fixtures / name / "data")
    assert command("train", "--out", name, "--workers", 1, "--stop-at", 1)[0] == 0
    assert contents(fixtures / name / "data") == store


def test_the_stored_settings_of_a_run_on_pairs_start_a_new_run(fixtures, command):
    assert command("train", "lora/config.toml", "--out", "again", "--workers", 1, "--stop-at", 1)[0] == 0
