"""Stored folders that were changed by hand, with their checksums computed again."""

import json
import shutil

import numpy as np
import pytest
import torch
from fuzz import reseal, use_model, use_store
from robots import reaching, tiny_policy

from tokenloom import InputError, export, load, restore_checkpoint, save_checkpoint, train
from tokenloom.text.template import Template

MODEL = "checkpoints/step-00000008/model"


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crafted")
    train(tiny_policy(folder / "run", reaching(folder / "reach.jsonl", 4)))
    return folder / "run"


def change(path, key, value):
    table = record = json.loads(path.read_text())
    *outer, last = (int(part) if part.isdigit() else part for part in key.split("/"))
    for part in outer:
        table = table[part]
    table[last] = value
    path.write_text(json.dumps(record))
    reseal(path.parent)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("settings/mlp_width", 10**8, "holds .* parameters"),
        ("settings/layers", 2000, "at most 1,024"),
        ("settings/vocab_size", 5, "its tokenizer"),
        ("files", {}, "damaged"),
        ("tokenizer/kind", "byte", "not of the kind"),
        ("lora", {"base": ".", "fingerprint": "0", "settings": {"rank": 1}}, "not the base"),
        ("policy/settings/history", 10**9, "at most 4,096"),
        ("policy/statistics/0/max_tokens", 10**9, "disagree"),
        ("policy/robots/0/settings/anchor", [0, 99], "disagree"),
    ],
)
def test_a_crafted_model_is_refused(finished_run, policy, tmp_path, monkeypatch, key, value, message):
    folder = shutil.copytree((policy if "policy" in key else finished_run) / MODEL, tmp_path / "model")
    monkeypatch.chdir(folder)
    change(folder / "model.json", key, value)
    with pytest.raises(InputError, match=message):
        use_model(folder)


def test_a_hugging_face_folder_cannot_claim_a_huge_network(finished_run, tmp_path):
    export(finished_run, tmp_path / "hub")
    change(tmp_path / "hub/config.json", "vocab_size", 10**9)
    with pytest.raises(InputError, match=r"holds .* parameters"):
        load(tmp_path / "hub")


@pytest.mark.parametrize("name", ["model.json", "model.safetensors", "tokenizer.json"])
def test_links_may_lead_only_into_the_hub_cache(finished_run, tmp_path, name):
    folder, blob = shutil.copytree(finished_run / MODEL, tmp_path / "model"), tmp_path / "blobs" / ("a" * 40)
    (folder / name).symlink_to((folder / name).rename(tmp_path / name))
    with pytest.raises(InputError, match="outside its folder"):
        load(folder)
    blob.parent.mkdir()
    (tmp_path / name).symlink_to((tmp_path / name).rename(blob))
    assert load(folder).context == 16


@pytest.mark.parametrize("name", ["tokens", "boundaries", "chunks"])
def test_a_store_stays_within_its_bounds(finished_run, policy, tmp_path, name):
    folder = shutil.copytree((policy if name == "chunks" else finished_run) / "data", tmp_path / "data")
    np.memmap(folder / f"0.train.{name}", np.uint8)[12:14] = 255
    reseal(folder)
    with pytest.raises(InputError, match="damaged"):
        use_store(folder)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = namespace(a='a') %}{% for _ in range(60) %}{% set s.a = s.a ~ s.a %}{% endfor %}",
    ],
)
def test_a_template_has_a_budget(source):
    with pytest.raises(InputError, match="256,000,000"):
        Template(source, "").render([], None)


def test_an_optimizer_state_that_lacks_an_entry_is_refused(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with pytest.raises(InputError, match=r"does not fit this one.*step"):
        restore_checkpoint(save_checkpoint(tmp_path, 1, model, optimizer), model, torch.optim.AdamW(model.parameters()))


def test_a_users_extra_may_share_keys_with_the_trainers(finished_run, tmp_path):
    loaded, extra = load(finished_run), {"config": {"lr": 0.1}, "progress": 0.5}
    export(save_checkpoint(tmp_path, 1, loaded.model, tokenizer=loaded.tokenizer, extra=extra).path, tmp_path / "hub")
    assert "Trained for 1 steps" in (tmp_path / "hub/README.md").read_text()
