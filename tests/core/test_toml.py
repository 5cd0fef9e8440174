"""Settings files in every encoding, and with the mistakes that people make in TOML."""

import pytest

from tokenloom import InputError, TrainConfig
from tokenloom.core.toml import parse_toml, to_toml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_survive_a_file(tmp_path, encoding):
    changes = {"data.mix": [{"path": "诗 a.csv", "weight": 2}], "train.buckets": [4, 8], "schedule.warmup_steps": 0.1}
    config = TrainConfig().override(changes)
    (tmp_path / "run.toml").write_text(to_toml(config), encoding=encoding, newline="\r\n")
    assert TrainConfig.from_toml(tmp_path / "run.toml") == config
    assert (config.data.mix[0].weight, config.train.buckets) == (2.0, (4, 8))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("out = “a”".encode(), "curly quotes"),
        (b"[optimizer]\nlr = 0,001\n", "decimal point"),
        (rb'out = "C:\Users\me"', "single quotes"),
        (rb'out = "runs\new"', "single quotes"),
        (b"[model]\ntied = True", "lower case"),
        (b"[train]\nsteps = 20k", "in quotes"),
        ('out = "é"\n# '.encode() + b"\xc3", "line 2: this is not valid utf-8"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_encoding_but_utf8_is_named(tmp_path, caplog, encoding):
    (tmp_path / "run.toml").write_text('out = "café"', encoding=encoding)
    assert parse_toml(tmp_path / "run.toml") == {"out": "café"}
    assert (f"as {encoding}. If that is wrong, save it again as UTF-8" in caplog.text) == ("utf-8" not in encoding)
