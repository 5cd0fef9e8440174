import pytest

from tokenloom import InputError, TrainConfig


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


def test_an_override_replaces_its_alternatives():
    config = TrainConfig().override({"train.steps": 5, "train.seed": 3}).override({"train.tokens": 1000})
    assert (config.train.steps, config.train.tokens, config.train.seed) == (None, 1000, 3)
