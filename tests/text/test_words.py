"""Encoding word by word must give the ids of the whole text, or else not be used."""

from unittest import mock

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from tokenloom.text import tokenizer as module
from tokenloom.text.tokenizer import END_OF_TEXT, Conventions, JsonTokenizer

QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPACES = [chr(point) for point in range(0x3001) if chr(point).isspace()]
PARTS = [*SPACES, *[" ", "\n"] * 12, "a", "cat", "'s", "1", "23", ".", "猫", "ю", "é", "\u0301", "<a>", END_OF_TEXT]
PAIRS = [first + second for first in PARTS for second in (" ", "  ", "\n", "\n\n", " a", "\na", " 1")]


def fitted(splitter, normalizer=None, added=(), parses=False):
    """It has a merge for every pair that its splitter leaves together, so a wrong cut changes the ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer = splitter, normalizer
    options = {"special_tokens": [END_OF_TEXT], "initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
    backend.train_from_iterator(PAIRS, trainers.BpeTrainer(vocab_size=2000, **options))
    backend.add_tokens(list(added))
    return JsonTokenizer(backend, 0, Conventions(parse_special_tokens=parses))


def split_by(pattern):
    return Sequence([Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)])


GPT2 = ByteLevel(add_prefix_space=False)
SAFE = {
    "gpt2": fitted(GPT2),
    "smollm": fitted(Sequence([Digits(individual_digits=True), GPT2]), parses=True),
    "qwen": fitted(split_by(QWEN), normalizers.NFC(), [AddedToken("<a>", lstrip=True)]),
    "llama": fitted(split_by(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))),
}
UNSAFE = {
    "prefix space": fitted(ByteLevel(add_prefix_space=True)),
    "no pattern": fitted(ByteLevel(add_prefix_space=False, use_regex=False)),
    "trailing spaces": fitted(split_by(r"\S+ ?|\s")),
    "sentencepiece": fitted(Metaspace()),
    "stripping": fitted(GPT2, normalizers.Strip()),
    "greedy token": fitted(GPT2, added=[AddedToken("<a>", rstrip=True)]),
    "token of two words": fitted(GPT2, added=["cat a"]),
}


def by_words(tokenizer, texts):
    with mock.patch.object(module, "_BY_WORDS_FROM_CHARACTERS", 1):
        return [ids.tolist() for ids in tokenizer.encode_batch(texts)]


def whole(tokenizer, texts):
    return [tokenizer.backend.encode(text).ids for text in texts]


@pytest.mark.parametrize("name", SAFE | UNSAFE)
def test_every_pair_keeps_its_ids(name):
    tokenizer, texts = (SAFE | UNSAFE)[name], [f"a{pair}" for pair in PAIRS]
    for some in (texts[::2], texts):  # The second time, half are in the cache.
        assert by_words(tokenizer, some) == whole(tokenizer, some)
    assert bool(tokenizer._word_encoder) == (name in SAFE)


@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), min_size=1, max_size=8))
def test_any_batch_keeps_its_ids(texts):
    with mock.patch("tokenloom.text.words._MAX_CACHE_BYTES", 2000):
        for tokenizer in SAFE.values():
            assert by_words(tokenizer, texts) == whole(tokenizer, texts)
