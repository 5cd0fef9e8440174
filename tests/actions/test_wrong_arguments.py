from functools import partial

import numpy as np
import pytest

from tokenloom import InputError
from tokenloom.actions import ActionCodec, ActionSpace

SPACE = ActionSpace.vector(2, "delta", tolerance=0.01)
ACTIONS = np.random.default_rng(0).normal(0, 0.05, (40, 2))


@pytest.fixture(scope="module")
def codec():
    return ActionCodec.fit(ACTIONS, space=SPACE, horizon=4, vocab_size=256)


def test_a_dict_is_no_space(codec):
    with pytest.raises(InputError, match="action space"):
        ActionCodec.fit(ACTIONS, space={"width": 2})
    with pytest.raises(InputError, match="action space"):
        codec.encode(ACTIONS, space={"width": 2})


@pytest.mark.parametrize("fps", ["30", np.array([30.0, 30.0]), 0, np.nan])
def test_fps_is_one_number(codec, fps):
    with pytest.raises(InputError, match="fps"):
        codec.encode(ACTIONS, fps=fps)


@pytest.mark.parametrize("actions", [1.0, np.array(1.0)])
def test_one_value_is_no_episode(actions):
    with pytest.raises(InputError, match="array of frames"):
        ActionCodec.fit({"actions": actions, "lengths": [1]}, space=SPACE)


@pytest.mark.parametrize("value", ["false", 2, 0.5, [True], np.array([True, False])])
def test_an_option_that_is_on_or_off_takes_only_a_boolean(codec, value, tmp_path):
    for name, call in (
        ("smooth", partial(codec.decode, codec.encode(ACTIONS[:4]))),
        ("smooth", codec.decoder),
        ("overwrite", partial(codec.save, tmp_path)),
    ):
        with pytest.raises(InputError, match=f"{name} must be True or False"):
            call(**{name: value})
        call(**{name: np.False_})


def test_a_file_is_no_work_dir(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="work_dir"):
        ActionCodec.fit(ACTIONS, space=SPACE, work_dir=tmp_path / "file")


def test_a_misspelt_option_of_the_processor_is_refused_at_once(codec):
    with pytest.raises(InputError, match="Did you mean max_tokens"):
        codec.logits_processor(offset=1, prompt_length=1, eos_token_id=0, max_token=9)


def test_an_end_token_outside_the_model_is_refused(codec):
    processor = codec.logits_processor(offset=0, prompt_length=1, eos_token_id=300)
    with pytest.raises(InputError, match="eos_token_id"):
        processor(np.zeros((1, 1), int), np.zeros((1, 300)))


def test_a_budget_that_a_refit_cannot_use_is_named(codec, caplog):
    assert codec.refit(ACTIONS, vocab_size=512).vocab_size == 256
    assert "vocab_size is not used" in caplog.text


@pytest.mark.parametrize("change", [{"levels": (0, 100)}, {"arm": "hand"}])
def test_a_change_that_a_preset_cannot_use_is_named(change, caplog):
    ActionSpace.preset("libero", gripper={"levels": (0, 1)})
    assert not caplog.text
    ActionSpace.preset("so101", gripper=change)
    assert f"The {next(iter(change))} of 'gripper'" in caplog.text
