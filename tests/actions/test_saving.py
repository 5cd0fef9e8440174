"""A codec on disk and on the hub."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from actions.oracle import DELTA, SPACES, fit, fitted, records
from helpers import flip_byte
from huggingface_hub.errors import LocalEntryNotFoundError

from tokenloom.actions import ActionCodec
from tokenloom.core.errors import DamagedError, InputError
from tokenloom.core.fingerprints import file_fingerprint, fingerprint
from tokenloom.storage.records import read_record, write_record

SPACE = SPACES["two profiles"]
NAMES = ["codec-report.json", "codec.json", "codec.safetensors"]


@pytest.fixture
def folder(tmp_path):
    fitted(SPACE).save(tmp_path / "codec")
    return tmp_path / "codec"


def read_all(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def craft(folder, change, version=1):
    """Edit a saved codec, and put its checksums and its fingerprint right."""
    record = read_record(folder / "codec.json", "codec", 1)
    arrays = safetensors.numpy.load_file(folder / "codec.safetensors")
    del record["fingerprint"], record["files"]
    change(record, arrays)
    safetensors.numpy.save_file(arrays, folder / "codec.safetensors")
    whole = json.loads(json.dumps(record))
    for number, profile in enumerate(whole["profiles"]):
        offsets, values = (arrays.get(f"{number}.{name}", np.zeros(0, int)) for name in ("offsets", "values"))
        profile["learned"] = [token.tolist() for token in np.split(values, offsets)[1:-1]]
    record["files"] = {"codec.safetensors": file_fingerprint(folder / "codec.safetensors")}
    write_record(folder / "codec.json", "codec", version, record | {"fingerprint": fingerprint(whole)})


@pytest.mark.parametrize("rate", [None, 7.5])
@pytest.mark.parametrize("name", SPACES)
def test_a_loaded_or_pickled_codec_is_the_same(name, rate, tmp_path):
    codec, (record,) = fitted(SPACES[name], rate), records(SPACES[name], 1, seed=30)
    codec.save(tmp_path)
    for other in (ActionCodec.load(tmp_path), pickle.loads(pickle.dumps(codec))):
        assert (other.fingerprint, other.report, other.spaces) == (codec.fingerprint, codec.report, codec.spaces)
        assert other.encode(**record) == codec.encode(**record)


def test_another_process_writes_the_same_bytes_without_torch(folder, tmp_path):
    (tmp_path / "input").write_bytes(pickle.dumps((records(SPACE), SPACE)))
    script = """
import pickle, sys
from tokenloom.actions import *
data, space = pickle.load(open("input", "rb"))
ActionCodec.fit(data, space=space, horizon=12, vocab_size=128, fps=20).save("again")
codec = ActionCodec.load("again")
codec.encode(**data[0]), codec.grammar(previous_first_order=[0] * 4).mask(), codec.token_features()
print({"torch", "transformers"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "set()\n", result.stderr
    assert sorted(read_all(folder)) == NAMES
    assert read_all(tmp_path / "again") == read_all(folder)


def test_another_codec_is_replaced_only_on_request(folder):
    fitted(SPACE).save(folder)
    other = fit(records(SPACE, seed=9), SPACE)
    with pytest.raises(InputError, match="another codec"):
        other.save(folder)
    assert ActionCodec.load(folder).fingerprint == fitted(SPACE).fingerprint
    other.save(folder, overwrite=True)
    assert ActionCodec.load(folder).fingerprint == other.fingerprint


@pytest.mark.parametrize("damage", [flip_byte, lambda path: path.write_bytes(path.read_bytes()[:40])])
@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_is_named(folder, name, damage):
    damage(folder / name)
    with pytest.raises(DamagedError, match=name):
        ActionCodec.load(folder)


def test_only_the_report_may_be_missing(folder):
    (folder / NAMES[0]).unlink()
    assert ActionCodec.load(folder).report is None
    for name in NAMES[:0:-1]:
        (folder / name).unlink()
        with pytest.raises(InputError, match=name):
            ActionCodec.load(folder)


def test_a_newer_version_is_refused(folder):
    craft(folder, lambda record, arrays: None)
    assert ActionCodec.load(folder).fingerprint == fitted(SPACE).fingerprint
    craft(folder, lambda record, arrays: None, version=2)
    with pytest.raises(InputError, match="Upgrade"):
        ActionCodec.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record, arrays: record.update(horizon=0), "horizon"),
        (lambda record, arrays: record.update(rate=-1.0), "rate"),
        (lambda record, arrays: record.update(profiles=[]), "ids"),
        (lambda record, arrays: record.update(code="import os"), "unknown field `code`"),
        (lambda record, arrays: record["profiles"][0].update(name="arm"), "name of its own"),
        (lambda record, arrays: record["profiles"][0].update(budget=21), "budget"),
        (lambda record, arrays: record["profiles"][0].update(budget=10**12), "budget"),
        (lambda record, arrays: record["profiles"][0].update(frames=10**12), "limit"),
        (lambda record, arrays: record["profiles"][0].update(levels=[]), "limit"),
        (lambda record, arrays: record["profiles"][0].update(radius=-1), "malformed"),
        (lambda record, arrays: arrays["0.values"].fill(2**30), "malformed"),
        (lambda record, arrays: arrays["0.offsets"].fill(0), "malformed"),
        (lambda record, arrays: arrays["0.offsets"].put(1, 10**6), "overlap"),
        (lambda record, arrays: arrays.update({"0.values": arrays["0.values"] / 2}), "integer"),
        (lambda record, arrays: record.update(horizon="12"), "horizon"),
        (lambda record, arrays: arrays.update({"0.offsets": arrays["0.offsets"][:0]}), "overlap"),
        (lambda record, arrays: arrays.pop("1.offsets"), "1.offsets"),
    ],
)
def test_a_crafted_file_is_refused(folder, change, message):
    craft(folder, change)
    with pytest.raises(InputError) as refusal:
        ActionCodec.load(folder)
    assert message in str(refusal.value).replace(str(folder), "")


def test_a_name_is_fetched_from_the_hub(tmp_path, monkeypatch):
    fitted(DELTA).save(tmp_path / "remote")
    (cache := tmp_path / "cache").mkdir()

    def download(repository, name, revision):
        assert repository == "someone/codec"
        (cache / name).write_bytes((tmp_path / "remote" / name).read_bytes())
        return str(cache / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    codec = ActionCodec.load("someone/codec")
    assert (codec.fingerprint, codec.report) == (fitted(DELTA).fingerprint, fitted(DELTA).report)


def test_a_cached_codec_opens_offline_without_its_report(folder, monkeypatch, caplog):
    def download(repository, name, revision):
        if name == NAMES[0]:
            raise LocalEntryNotFoundError("offline")
        return str(folder / name)

    (folder / NAMES[0]).unlink()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert ActionCodec.load("someone/codec").fingerprint == fitted(SPACE).fingerprint
    assert "max_step is estimated" in caplog.text


@pytest.mark.parametrize("change", [{"profile": "other"}, {"steps": [1]}, {"steps": [1, -1]}, {"steps": [1, 10**30]}])
def test_step_limits_that_do_not_fit_are_refused(folder, change):
    report = read_record(folder / NAMES[0], "codec-report", 1)
    report["step_limits"][0] |= change
    write_record(folder / NAMES[0], "codec-report", 1, report)
    with pytest.raises(DamagedError, match="step limits"):
        ActionCodec.load(folder)
