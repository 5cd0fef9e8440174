"""Fitting a BPE to text without spaces."""

import base64
import random
import shutil

import pytest
from helpers import outcome, sentences, tiny, write_jsonl

from tokenloom import train
from tokenloom.text import fit
from tokenloom.text.config import TokenizerConfig

HANZI = [chr(0x4E00 + n) for n in range(300)]


def draw(alphabet, count, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=count))


def fitted(texts):
    return fit.fit_tokenizer(TokenizerConfig(kind="bpe", vocab_size=700), texts, sum(len(t.encode()) for t in texts))


@pytest.mark.parametrize(
    ("texts", "characters_per_token"),
    [
        ([draw("ACGT", 65_000)], 3),
        ([draw("ACGT", 60, seed) + "\n" for seed in range(5000)], 3),
        ([draw(HANZI, 21_000)], 0.9),
        (["a" * 65_000], 16),
        (["-" * 65_000], 16),
        ([" " * 65_000], 16),
        ([base64.b64encode(random.Random(0).randbytes(200_000)).decode()], 1),
    ],
    ids=["DNA", "FASTA", "Chinese", "letter", "mark", "blank", "base64"],
)
def test_text_without_spaces_is_fitted_on_a_bounded_sample_of_short_words(texts, characters_per_token, monkeypatch):
    seen, fit_bpe = [], fit.fit_bpe
    monkeypatch.setattr(fit, "_FIT_RUN_BYTES", 30_000)
    monkeypatch.setattr(fit, "fit_bpe", lambda sample, *rest: seen.extend(sample) or fit_bpe(sample, *rest))
    tokenizer, text = fitted([*texts, "the cat " * 50]), texts[0][:2000]
    words = [each for each in seen if each.strip("\n") and "the cat" not in each]
    assert max(map(len, words)) <= 48 and 25_000 < sum(len(word.encode()) for word in words) < 35_000
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text and len(text) / len(ids) > characters_per_token
    assert len(tokenizer.encode(" cat")) == 1


def test_ordinary_text_is_fitted_whole():
    image = base64.b64encode(random.Random(0).randbytes(48_000)).decode()
    chinese = "。".join(draw(HANZI, 5 + seed % 40, seed) for seed in range(400))
    texts = [*sentences(300), "-" * 300, " " * 300, draw("ACGT", 3000), f"![](data:image/png;base64,{image})", chinese]
    assert fitted(texts).backend.to_str() == fit.fit_bpe(texts, 700).backend.to_str()


def test_a_run_that_writes_its_store_again_keeps_the_tokenizer_that_it_was_given(tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "dna.jsonl", [draw("ACGT", 700, seed) for seed in range(450)])
    changes = {"tokenizer": {"kind": "bpe", "vocab_size": 270}, "train.steps": 4, "samples.count": 0}
    with monkeypatch.context() as patch:
        patch.setattr(fit, "_with_runs_cut", list)  # As an earlier release fitted it.
        older = train(tiny(tmp_path / "run", data, changes | {"stop_at": 2})).tokenizer
    assert train(tiny(tmp_path / "new", data, changes | {"stop_at": 1})).tokenizer.fingerprint != older.fingerprint
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    shutil.rmtree(tmp_path / "run/data")
    for name in ("run", "whole"):
        train(tiny(tmp_path / name, data, changes))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_qwens_split_joins_a_mark_to_an_english_word_but_not_to_a_chinese_one():
    tokenizer = fit.fit_bpe(["明月光，地上霜。 a_name 12"] * 50, 400, "qwen")
    pieces = [tokenizer.decode([token]) for token in tokenizer.encode("明月光，地上霜。 a_name 12")]
    assert pieces == ["明月光", "，", "地上霜", "。", " a", "_name", " ", "1", "2"]
