"""Our own implementation of DCT + BPE, the method of FAST, for the benchmarks to compare with."""

import numpy as np
import scipy.fft
from tokenizers import Tokenizer, models, trainers

_ZERO = 0x4E00  # Coefficients are written as the characters around this one.


def coefficients(paths, step):
    """(chunks, frames, columns) to rounded DCT coefficients, lowest frequency first."""
    return np.rint(scipy.fft.dct(paths, axis=1, norm="ortho") / step).astype(int)


def from_coefficients(rounded, step):
    return scipy.fft.idct(rounded * step, axis=1, norm="ortho")


def to_text(rounded):
    return ["".join(map(chr, row.ravel() + _ZERO)) for row in rounded]


def from_text(text):
    return np.array([ord(character) - _ZERO for character in text], int)


def fit_bpe(rounded, vocab_size):
    tokenizer = Tokenizer(models.BPE())
    alphabet = [chr(_ZERO + value) for value in range(rounded.min(), rounded.max() + 1)]
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(to_text(rounded), trainer)
    return tokenizer
