"""Fitting a tokenizer to training text."""

import logging
import re
from collections.abc import Iterable, Iterator

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import (
    END_OF_TEXT,
    ByteTokenizer,
    CharTokenizer,
    JsonTokenizer,
    byte_alphabet,
    code_points,
)
from tokenloom.text.words import QWEN_PATTERN

log = logging.getLogger(__name__)

_UNKNOWN = "<|unk|>"

_FIT_BYTES = 32_000_000  # A BPE is fitted on an even sample of this size, which bounds its memory.
# In a script like Chinese, hardly a run between two punctuation marks comes twice, and each character costs 200 bytes.
_FIT_WIDE_CHARACTERS = 2_000_000
# (bytes of text, vocabulary) pairs. A small corpus cannot teach a model many tokens.
_VOCAB_SIZES = ((2e5, 512), (4e6, 1024), (3e7, 4096), (3e8, 8192), (3e9, 16384), (float("inf"), 32768))

# The time to fit a BPE grows with the total length of the distinct words, and with the square of each one's. Text
# without spaces, such as DNA or base64, is all distinct words, or a few huge ones. These patterns find both.
_RUN = re.compile(r"[\w+/=]{48,}|[^\w\s]{256,}")
_BLANKS = re.compile(r"\s{256,}")
_HUGE_WORD = re.compile(r"[^\W\d]{256,}|\d{256,}|\W{256,}")
_PIECE_CHARACTERS = 48
_FIT_RUN_BYTES = 3_000_000

# Qwen's pattern joins a punctuation mark to the word after it. In Chinese, merges across the two gave a model 7% more
# bits per byte. So none are learned, unless the word begins with a letter of ASCII, as in "_name".
_QWEN_FIT_PATTERN = QWEN_PATTERN.replace(r"|[^\r\n", r"|(?!\p{P}[^a-zA-Z])[^\r\n")


def fit_tokenizer(config: TokenizerConfig, texts: Iterable[str], text_bytes: int) -> JsonTokenizer:
    if config.kind == "byte":
        return byte_tokenizer()
    if config.kind == "char":
        return fit_chars(texts)
    sample = list(_sample(texts, _FIT_BYTES / max(1, text_bytes)))
    wide = sum(np.count_nonzero(code_points(text) >= 0x800) for text in sample if not text.isascii())
    sample = list(_sample(sample, _FIT_WIDE_CHARACTERS / max(1, int(wide))))
    vocab_size = config.vocab_size or _default_vocab_size(text_bytes, sample)
    log.info("Fitting a BPE tokenizer of up to %s tokens.", f"{vocab_size:,}")
    return fit_bpe(_with_runs_cut(sample), vocab_size, config.split)


def _default_vocab_size(text_bytes: int, sample: Iterable[str]) -> int:
    """The vocabulary grows with the corpus. A script like Chinese gets more, so that its characters are tokens."""
    wide = sum(ord(character) >= 0x800 for character in _alphabet(sample))
    return next(size for limit, size in _VOCAB_SIZES if text_bytes < limit) + round(1.25 * wide / 256) * 256


def fit_chars(texts: Iterable[str]) -> CharTokenizer:
    tokens = [*_alphabet(texts), END_OF_TEXT, _UNKNOWN]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges=[], unk_token=_UNKNOWN))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT, _UNKNOWN])
    return CharTokenizer(backend, vocab[END_OF_TEXT])


def byte_tokenizer() -> ByteTokenizer:
    backend = _byte_level(models.BPE(byte_alphabet(), merges=[]))
    backend.add_special_tokens([END_OF_TEXT])
    return ByteTokenizer(backend, backend.get_vocab()[END_OF_TEXT])


def fit_bpe(texts: Iterable[str], vocab_size: int, split: str | None = None) -> JsonTokenizer:
    backend = _byte_level(models.BPE())
    if split == "qwen":
        backend.pre_tokenizer = _splitting_by(_QWEN_FIT_PATTERN)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    if split == "qwen":
        backend.pre_tokenizer = _splitting_by(QWEN_PATTERN)
    return JsonTokenizer(backend, backend.get_vocab()[END_OF_TEXT])


def _sample(texts: Iterable[str], share: float) -> Iterator[str]:
    seen = kept = 0
    for text in texts:
        if kept <= share * seen:
            kept += len(text)
            yield text
        seen += len(text)


def _with_runs_cut(texts: list[str]) -> list[str]:
    """The texts, with an even sample of short pieces in place of their runs without spaces, if those would be slow.

    Ordinary text stays as it is, even with a long link or an embedded image here and there.
    """
    # Splitting first is several times as fast as the pattern alone.
    candidates = (word for text in texts for word in text.split() if len(word) >= _PIECE_CHARACTERS)
    runs = [run for word in candidates for run in _RUN.findall(word)]
    runs += [run for text in texts for run in _BLANKS.findall(text)]
    size = sum(len(run.encode()) for run in runs)
    characters = sum(map(len, texts))
    are_many = size > 250_000 and sum(map(len, runs)) > characters / 4
    squares = (len(word.encode()) ** 2 for run in runs for word in _HUGE_WORD.findall(run))
    if not are_many and sum(squares) < 2e9 + 400 * characters:  # They add a second, or double the time at most.
        return texts
    pieces = (run[n : n + _PIECE_CHARACTERS] for run in runs for n in range(0, len(run), _PIECE_CHARACTERS))
    rest = (part for text in texts for between in _RUN.split(text) for part in _BLANKS.split(between))
    return [*rest, *_sample(pieces, _FIT_RUN_BYTES / size)]


def _alphabet(texts: Iterable[str]) -> list[str]:
    seen = np.zeros(0x110000, dtype=bool)
    for text in texts:
        seen[code_points(text)] = True
    return list(map(chr, np.flatnonzero(seen)))


def _splitting_by(pattern: str) -> pre_tokenizers.PreTokenizer:
    words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend
