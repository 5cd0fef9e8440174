import pytest

from tokenloom import InputError, TrainConfig
from tokenloom.core.toml import to_toml


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nlayer = 2", "Unknown setting model.layer. Did you mean model.layers?"),
        ("[modle]\nlayers = 2", "Did you mean model?"),
        ("steps = 5", "Did you mean train.steps?"),
        ("[model]\nlayers = 2.0", "model.layers must be an integer"),
        ("[model]\nlayers = true", "model.layers must be an integer"),
        ("[model]\nkind = 'lsmt'", "Did you mean lstm?"),
        ("[optimizer]\nlr = nan", "must be finite"),
        ("model = 3", "is a section"),
        ("[[data.mix]]\nweight = 1", "data.mix.path is missing"),
        ("[train]\nsteps = 5\nepochs = 1", "one budget"),
        ("[train]\nbatch-size = 5\nbatch_size = 6", "given twice"),
        ("[train\n", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=r"run\.toml") as refusal:
        TrainConfig.from_toml(tmp_path / "run.toml")
    assert message in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_survive_a_file(tmp_path, encoding):
    changes = {"data.mix": [{"path": "诗 a.csv", "weight": 2}], "train.buckets": [4, 8], "schedule.warmup_steps": 0.1}
    config = TrainConfig().override(changes)
    (tmp_path / "run.toml").write_text(to_toml(config), encoding=encoding, newline="\r\n")
    assert TrainConfig.from_toml(tmp_path / "run.toml") == config
    assert (config.data.mix[0].weight, config.train.buckets) == (2.0, (4, 8))


def test_an_override_replaces_its_alternatives():
    config = TrainConfig().override({"train.steps": 5, "train.seed": 3}).override({"train.tokens": 1000})
    assert (config.train.steps, config.train.tokens, config.train.seed) == (None, 1000, 3)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("out = “a”".encode(), "curly quotes"),
        (b"[optimizer]\nlr = 0,001\n", "decimal point"),
        (rb'out = "C:\Users\me"', "single quotes"),
        (rb'out = "runs\new"', "single quotes"),
        (b"[model]\ntied = True", "lower case"),
        (b'out = "caf\xe9"', "as UTF-8"),
        (b"[optimizer]\nlr = " + b"9" * 400, "finite"),
        (b"a." * 5000 + b"a = 1", "too deeply"),
        (b"#" * 1_000_001, "1,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_is_named_with_its_fix(tmp_path, raw, message):
    (tmp_path / "run.toml").write_bytes(raw)
    with pytest.raises(InputError, match=message):
        TrainConfig.from_toml(tmp_path / "run.toml")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_settings_as_a_person_types_them(tmp_path, encoding):
    (tmp_path / "run.toml").write_text("# Café\nout = 'runs\\new'\n[Model]\nKind = 'LSTM'\n", encoding=encoding)
    config = TrainConfig.from_toml(tmp_path / "run.toml")
    assert (config.out, config.model.kind) == ("runs\\new", "lstm")
