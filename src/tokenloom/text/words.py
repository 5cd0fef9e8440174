"""Encoding a large batch of text word by word, so that a word which comes again is not encoded again.

Most tokenizers split text at words before they merge anything. With those, a text's ids are its words' ids in a row.
"""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import tokenizers
from numpy.typing import NDArray

Ids = NDArray[np.uint32]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
# Neither pattern joins a space to the word before it.
_SAFE_SPLITS = [
    {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    for pattern in (LLAMA3_PATTERN, QWEN_PATTERN)
]
# The last byte but one of each white space character beyond ASCII, such as a no-break space.
_MAY_BE_SPACE = np.isin(np.arange(256), [0x80, 0x81, 0x9A, 0xA0, 0xC2])
_MAX_CACHE_BYTES = 50_000_000
_BYTES_PER_ENTRY = 130  # What Python takes for a word and its ids, beside their contents.


def word_separators(backend: tokenizers.Tokenizer, parses_special_tokens: bool) -> bytes:
    """The characters before which a text may be cut, after a word, with no change in its ids. There may be none."""
    matched = [t for t in backend.get_added_tokens_decoder().values() if parses_special_tokens or not t.special]
    if any(token.rstrip or token.single_word or token.content.split() != [token.content] for token in matched):
        return b""
    if backend.pre_tokenizer is None or not isinstance(backend.normalizer, tokenizers.normalizers.NFC | None):
        return b""
    described = json.loads(backend.pre_tokenizer.__getstate__())
    *splits, last = described.get("pretokenizers") or [described]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return b""
    if last["use_regex"] and all(split["type"] == "Digits" for split in splits):
        return b" \n"  # This is GPT-2's pattern.
    return b" " if len(splits) == 1 and splits[0] in _SAFE_SPLITS else b""


class WordEncoder:
    """`encode` gives the ids of some words in a row, and the offsets between the words."""

    def __init__(self, separators: bytes, encode: Callable[[list[str]], tuple[Ids, NDArray[np.int64]]]) -> None:
        self._separators, self._encode = separators, encode
        self._cache: dict[str, bytes] = {}
        self._cached_bytes = 0

    def __call__(self, texts: Sequence[str]) -> list[Ids]:
        import pyarrow

        encoded = [text.encode() for text in texts]
        data = np.frombuffer(b"".join(encoded), np.uint8)
        ends = np.cumsum([0, *map(len, encoded)])
        cuts = _cuts(data, ends, self._separators)
        buffers = [None, pyarrow.py_buffer(cuts), pyarrow.py_buffer(data)]
        words = pyarrow.Array.from_buffers(pyarrow.large_string(), len(cuts) - 1, buffers).dictionary_encode()
        # In `rows`, each word's place is taken by the bytes of its ids.
        rows = pyarrow.array(self._look_up(words.dictionary.to_pylist()), pyarrow.large_binary()).take(words.indices)
        _, offsets, ids = rows.buffers()
        stops = np.frombuffer(offsets, np.int64, len(cuts))[np.searchsorted(cuts, ends)]
        return [np.frombuffer(ids, np.uint32, (stop - start) // 4, start) for start, stop in pairwise(stops.tolist())]

    def _look_up(self, words: list[str]) -> list[bytes]:
        if self._cached_bytes > _MAX_CACHE_BYTES:
            self._cache, self._cached_bytes = {}, 0
        cache = self._cache
        new = [word for word in words if word not in cache]
        ids, offsets = self._encode(new)
        data = ids.tobytes()
        cache.update(zip(new, (data[start:stop] for start, stop in pairwise((4 * offsets).tolist())), strict=True))
        self._cached_bytes += 2 * len(data) + _BYTES_PER_ENTRY * len(new)
        return list(map(cache.__getitem__, words))


def _cuts(data: NDArray[np.uint8], ends: NDArray[np.int64], separators: bytes) -> NDArray[np.int64]:
    """The offsets between the words of UTF-8 texts, which have these `ends`."""
    is_cut = np.zeros(len(data) + 1, bool)
    for separator in separators:
        is_cut[2:-1] |= data[2:] == separator
    places = np.flatnonzero(is_cut)
    before = data[places - 1]
    is_cut[places[(before <= ord(" ")) | ((before >= 0x80) & _MAY_BE_SPACE[data[places - 2]])]] = False
    is_cut[ends] = True
    return np.flatnonzero(is_cut)
