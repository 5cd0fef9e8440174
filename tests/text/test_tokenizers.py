import json
import pickle

import pytest
import tokenizers
from helpers import sentences
from hypothesis import given
from hypothesis import strategies as st

from tokenloom import InputError
from tokenloom.text.config import TokenizerConfig
from tokenloom.text.files import open_tokenizer
from tokenloom.text.fit import byte_tokenizer, fit_bpe, fit_chars, fit_tokenizer
from tokenloom.text.tokenizer import END_OF_TEXT, JsonTokenizer, encode_batch

TEXTS = [*sentences(50), "春眠不觉晓 🙂\n", END_OF_TEXT]
FITTED = {"char": fit_chars(TEXTS), "byte": byte_tokenizer(), "bpe": fit_bpe(TEXTS, 300)}


@pytest.mark.parametrize("kind", ["byte", "bpe"])
@given(text=st.text())
def test_any_text_round_trips(kind, text):
    assert FITTED[kind].decode(FITTED[kind].encode(text)) == text


@pytest.mark.parametrize("kind", ["char", "byte"])
@given(text=st.text() | st.text("the cat\n春🙂"))
def test_the_fast_path_agrees_with_the_stored_json(kind, text):
    assert FITTED[kind].encode(text) == FITTED[kind].backend.encode(text).ids


@pytest.mark.parametrize("kind", FITTED)
def test_text_that_spells_a_special_token_stays_text(kind):
    text = f"the {END_OF_TEXT} cat"
    for tokenizer in (FITTED[kind], pickle.loads(pickle.dumps(FITTED[kind]))):
        assert tokenizer.eot_id not in tokenizer.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_existing_tokenizer_uses_its_declared_end_and_never_truncates(tmp_path):
    backend = tokenizers.Tokenizer.from_str(FITTED["bpe"].backend.to_str())
    backend.add_special_tokens(["<|stop|>"])
    backend.enable_truncation(3)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert open_tokenizer(str(tmp_path)).eot_id == FITTED["bpe"].eot_id
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|stop|>"}}))
    tokenizer = open_tokenizer(str(tmp_path / "tokenizer.json"))
    assert tokenizer.eot_id == backend.token_to_id("<|stop|>") == tokenizer.vocab_size - 1
    assert tokenizer.encode("the cat sees a red dog") == FITTED["bpe"].encode("the cat sees a red dog")
    with pytest.raises(InputError, match="has no token '<end>'"):
        open_tokenizer(str(tmp_path), "<end>")


def test_a_file_that_is_no_tokenizer_is_named(tmp_path):
    (tmp_path / "t.json").write_text("{}")
    with pytest.raises(InputError, match=r"t\.json is not a tokenizer\.json"):
        open_tokenizer(str(tmp_path / "t.json"))
    with pytest.raises(InputError, match="does not exist"):
        open_tokenizer(str(tmp_path / "other.json"))


def test_ids_outside_the_vocabulary_are_refused():
    with pytest.raises(InputError, match="end-of-text id 300 lies outside"):
        JsonTokenizer(FITTED["bpe"].backend, 300)

    class Careless:
        vocab_size, eot_id = 5, 0

        def encode(self, text):
            return [5]

    with pytest.raises(InputError, match="outside its vocabulary"):
        encode_batch(Careless(), ["x"])


def test_a_tokenizer_by_its_hub_name():
    try:
        tokenizer = open_tokenizer("openai-community/gpt2")
    except InputError as error:
        pytest.skip(str(error))
    assert (tokenizer.eot_id, tokenizer.vocab_size, tokenizer.encode("Hello world")) == (50256, 50257, [15496, 995])


def test_a_script_without_spaces_is_fitted_on_a_smaller_sample(monkeypatch):
    monkeypatch.setattr("tokenloom.text.fit._FIT_WIDE_CHARACTERS", 100)
    monkeypatch.setattr("tokenloom.text.fit.fit_bpe", lambda texts, *_: len(texts))
    assert [fit_tokenizer(TokenizerConfig(), [text] * 100, 1000) for text in ("春眠不觉晓", "a cat", "кошка")] == [
        20,
        100,
        100,
    ]
