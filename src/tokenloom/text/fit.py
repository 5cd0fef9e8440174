"""Fitting a tokenizer to training text."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenloom.text.config import TokenizerConfig
from tokenloom.text.tokenizer import END_OF_TEXT, ByteTokenizer, CharTokenizer, JsonTokenizer, code_points

log = logging.getLogger(__name__)

UNKNOWN = "<|unk|>"

_FIT_BYTES = 32_000_000  # A BPE is fitted on an even sample of this size, which bounds its memory.
# (bytes of text, vocabulary) pairs. A small corpus cannot teach a model many tokens.
_VOCAB_SIZES = ((2e5, 512), (4e6, 1024), (3e7, 4096), (3e8, 8192), (3e9, 16384), (float("inf"), 32768))


def fit_tokenizer(config: TokenizerConfig, texts: Iterable[str], text_bytes: int) -> JsonTokenizer:
    if config.kind == "byte":
        return byte_tokenizer()
    if config.kind == "char":
        return fit_chars(texts)
    sample = list(_sample(texts, _FIT_BYTES / max(1, text_bytes)))
    vocab_size = config.vocab_size or default_vocab_size(text_bytes, sample)
    log.info("Fitting a BPE tokenizer of up to %s tokens.", f"{vocab_size:,}")
    return fit_bpe(sample, vocab_size)


def default_vocab_size(text_bytes: int, sample: Iterable[str]) -> int:
    """The vocabulary grows with the corpus. A script like Chinese gets more, so that its characters are tokens."""
    wide = sum(ord(character) >= 0x800 for character in _alphabet(sample))
    return next(size for limit, size in _VOCAB_SIZES if text_bytes < limit) + round(1.25 * wide / 256) * 256


def fit_chars(texts: Iterable[str]) -> CharTokenizer:
    tokens = [*_alphabet(texts), END_OF_TEXT, UNKNOWN]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges=[], unk_token=UNKNOWN))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END_OF_TEXT, UNKNOWN])
    return CharTokenizer(backend, vocab[END_OF_TEXT])


def byte_tokenizer() -> ByteTokenizer:
    # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (char for char in alphabet if ord(char) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = _byte_level(models.BPE(vocab, merges=[]))
    backend.add_special_tokens([END_OF_TEXT])
    return ByteTokenizer(backend, backend.get_vocab()[END_OF_TEXT])


def fit_bpe(texts: Iterable[str], vocab_size: int) -> JsonTokenizer:
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return JsonTokenizer(backend, backend.get_vocab()[END_OF_TEXT])


def _sample(texts: Iterable[str], share: float) -> Iterator[str]:
    seen = kept = 0
    for text in texts:
        if kept <= share * seen:
            kept += len(text)
            yield text
        seen += len(text)


def _alphabet(texts: Iterable[str]) -> list[str]:
    seen = np.zeros(0x110000, dtype=bool)
    for text in texts:
        seen[code_points(text)] = True
    return list(map(chr, np.flatnonzero(seen)))


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend
