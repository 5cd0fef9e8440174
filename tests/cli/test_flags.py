"""How settings are typed: shorthand, bare booleans, other trainers' names, and the help."""

import dataclasses
import json
import re
import runpy
import shlex
import tomllib
import typing

import pytest
from helpers import ROOT, flags
from surface import command_flags, settings

from tokenloom import InputError, TrainConfig
from tokenloom.cli.commands import train
from tokenloom.cli.main import import_command
from tokenloom.cli.parsing import parse
from tokenloom.cli.train_config import given_settings, read_config
from tokenloom.config.other_trainers import TABLE, refuse_foreign_names
from tokenloom.core.settings import flatten, to_dict

KEYS = [line.removeprefix("setting ") for line in settings(TrainConfig)]


def from_flags(*words):
    words = train.preprocess(["--data.path", "books", *map(str, words)])
    arguments = parse(train.Arguments, "tokenloom train", words)
    return read_config(arguments.file, given_settings(arguments))


def value_of(config, key):
    return flatten(to_dict(config))[key]


def keys_of_type(wanted, cls=TrainConfig, prefix=""):
    for name, hint in typing.get_type_hints(cls).items():
        if dataclasses.is_dataclass(hint):
            yield from keys_of_type(wanted, hint, f"{prefix}{name}.")
        elif hint in (wanted, wanted | None):
            yield prefix + name


@pytest.fixture(params=["flag", "toml", "override"])
def read(request, tmp_path):
    """Builds settings from one key and value, in each of the three ways to give them."""

    def build(key, value):
        if request.param == "flag":
            return from_flags(f"--{key}", *(value if isinstance(value, list) else [value]))
        if request.param == "override":
            return TrainConfig().override({key: value})
        (tmp_path / "run.toml").write_text(f"{key} = {json.dumps(value)}")
        return TrainConfig.from_toml(tmp_path / "run.toml")

    return build


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("train.steps", "20k", 20_000),
        ("train.steps", "1.5K", 1500),
        ("train.steps", "1.001k", 1001),  # In floats, 1.001 * 1000 is just below 1001.
        ("train.steps", "1_000", 1000),
        ("train.tokens", "10M", 10**7),
        ("train.tokens", "2B", 2 * 10**9),
        ("train.tokens", "1e7", 10**7),
        ("train.tokens", 1e7, 10**7),
        ("train.tokens", 1e23, 10**23),
        ("train.buckets", ["1k", 2000], [1000, 2000]),
        ("schedule.warmup_steps", "2k", 2000),
        ("schedule.warmup_steps", 1e3, 1000),
        ("schedule.warmup_steps", 1, 1),
        ("schedule.warmup_steps", 1.0, 1.0),
        ("schedule.warmup_steps", 0.1, 0.1),
        ("robot.angles", ["2k", "1e3", 2, -1], ["2k", "1e3", 2, -1]),
        ("data.column", "2k", "2k"),
        ("model.size", "1m", "1m"),
        ("model.size", "1B", "1b"),
        ("train.precision", "bf16", "bfloat16"),
        ("train.precision", "FP32", "float32"),
        ("schedule.kind", "wsd", "warmup_stable_decay"),
    ],
)
def test_shorthand_gives_the_canonical_value(read, key, typed, expected):
    assert repr(value_of(read(key, typed), key)) == repr(expected)


def test_every_integer_setting_takes_a_count(read):
    for key in keys_of_type(int):
        assert value_of(read(key, "1k"), key) == 1000


@pytest.mark.parametrize("typed", ["1.2345k", 1.5, 100.5, 2.0, "1e-3", "k", "2kk", "1e999999999", "1,000", "inf"])
def test_a_count_that_is_not_whole_is_refused(read, typed, capsys):
    with pytest.raises((InputError, SystemExit)) as refusal:
        read("train.steps", typed)
    assert "must be an integer" in f"{refusal.value}{capsys.readouterr().err}"


def test_a_run_stores_canonical_values(tmp_path, corpus, command):
    changes = {"train.steps": "1k", "train.precision": "fp32", "schedule.kind": "wsd", "stop_at": 1}
    assert command(*flags(tmp_path / "run", corpus, changes))[0] == 0
    stored = flatten(tomllib.loads((tmp_path / "run/config.toml").read_text()))
    assert [stored[key] for key in list(changes)[:3]] == [1000, "float32", "warmup_stable_decay"]


def test_other_commands_take_counts():
    assert parse(import_command("generate").Arguments, "", ["run", "--max-tokens", "2k"]).max_tokens == 2000
    assert parse(import_command("codec").Arguments, "", ["fit", "a", "--out=b", "--vocab-size=4k"]).vocab_size == 4000


@pytest.mark.parametrize("key", list(keys_of_type(bool)))
def test_every_boolean_works_bare(key):
    assert value_of(from_flags(f"--{key.replace('_', '-')}"), key) is True
    assert value_of(from_flags(f"--{key}", "false"), key) is False


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.toml --train.compile", True),
        ("--train.compile a.toml", True),
        ("--train.compile --dry-run a.toml", True),
        ("--samples.prompts x --train.compile a.toml", True),
        ("--train.compile False a.toml", False),
        ("--train.compile=false a.toml", False),
        ("a.toml --train.compile true", True),
        ("a.toml", False),
    ],
)
def test_a_boolean_leaves_the_settings_file_alone(tmp_path, monkeypatch, line, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text("train = {steps = 7, exact = false}")
    loop = from_flags(*line.split()).train
    assert (loop.steps, loop.exact, loop.compile) == (7, False, expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning-rate 3e-4", "of Hugging Face and nanoGPT. Did you mean --optimizer.lr?"),
        ("--max_steps=5", "Did you mean --train.steps?"),
        ("--gradient-accumulation-steps 4", "--train.batch-size to that x gradient accumulation steps x devices"),
        ("--bf16 --lora_r 8", "There is no fp16.\n--lora_r is a setting of Hugging Face. Did you mean --lora.rank?"),
        ("--train.learning-rate 1", "Did you mean --optimizer.lr?"),
        ("--lora.r 8", "Did you mean --lora.rank?"),
        ("--train.stesp 5", "--train.steps"),
        ("--rollout.steps 5", "--rollout.max-steps"),
        ("--train.compile yes", "true, false"),
    ],
)
def test_a_wrong_flag_names_the_right_one(command, line, message):
    status, _, error = command("train", *line.split())
    assert status == 2 and message in error


def test_every_foreign_name_names_ours(read):
    for row in TABLE:
        assert {row.ours, *re.findall("`(.+?)`", row.advice)} <= set(KEYS)
        for name in {name for names in row.names().values() for name in names} - {row.ours}:
            with pytest.raises(
                InputError, match=rf"{name} is a setting of .* mean (--)?{row.ours.replace('_', '.')}\?"
            ):
                read(name, 1)


def test_no_setting_of_ours_is_taken_for_a_foreign_one():
    refuse_foreign_names(KEYS)


def test_the_page_of_other_trainers_is_current():
    page = runpy.run_path(ROOT / "docs/settings.py")["other_trainers_page"]()
    assert (ROOT / "docs/other-trainers.md").read_text(encoding="utf-8") == page


def test_train_help_opens_with_examples_and_flags_that_work(command):
    opening = command("train", "--help")[1].partition("positional arguments")[0]
    examples = re.findall(r"^  tokenloom train (.*)", opening, re.MULTILINE)
    common = re.findall(r"^  (--\S+(?: \S+)?)  ", opening, re.MULTILINE)
    assert len(examples) >= 3 and len(common) == 12
    assert max(map(len, opening.splitlines()[:-1])) <= 80
    for line in examples + common:
        from_flags(*shlex.split(line))


@pytest.mark.parametrize("name", command_flags())
def test_help_lists_every_flag(command, name):
    status, out, _ = command(*name.split(), "--help")
    assert status == 0 and set(command_flags()[name]) <= set(re.findall(r"--[\w.-]+", out))


def test_codec_alone_shows_its_subcommands(command):
    status, out, _ = command("codec")
    assert status == 0 and "fit" in out and "report" in out
