"""Encoding a large batch of text word by word, so that each distinct word is encoded once.

Most tokenizers split text at words before they merge anything. With those, a text's ids are its words' ids in a row.
"""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import tokenizers
from numpy.typing import NDArray

Ids = NDArray[np.uint32]

# The splitting patterns of Llama 3 and of Qwen. Neither joins a space to the word before it.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SAFE_SPLITS = [
    {"type": "Split", "pattern": {"Regex": _PATTERN % digits}, "behavior": "Isolated", "invert": False}
    for digits in ("{1,3}", "")
]
# The last byte but one of each white space character beyond ASCII, such as a no-break space.
_MAY_BE_SPACE = np.isin(np.arange(256), [0x80, 0x81, 0x9A, 0xA0, 0xC2])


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


def encode_by_words(
    texts: Sequence[str], separators: bytes, encode: Callable[[list[str]], tuple[Ids, NDArray[np.int64]]]
) -> list[Ids]:
    """`encode` gives the ids of some words in a row, and the offsets between the words."""
    import pyarrow

    encoded = [text.encode() for text in texts]
    data, ends = np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])
    is_cut = np.zeros(len(data) + 1, bool)
    for separator in separators:
        is_cut[2:-1] |= data[2:] == separator
    places = np.flatnonzero(is_cut)
    before = data[places - 1]
    is_cut[places[(before <= ord(" ")) | ((before >= 0x80) & _MAY_BE_SPACE[data[places - 2]])]] = False
    is_cut[ends] = True
    cuts = np.flatnonzero(is_cut)

    buffers = [None, pyarrow.py_buffer(cuts), pyarrow.py_buffer(data)]
    words = pyarrow.Array.from_buffers(pyarrow.large_string(), len(cuts) - 1, buffers).dictionary_encode()
    ids, offsets = encode(words.dictionary.to_pylist())
    rows = pyarrow.LargeListArray.from_arrays(offsets, ids).take(words.indices)
    tokens, stops = rows.values.to_numpy(), rows.offsets.to_numpy()[np.searchsorted(cuts, ends)]
    return [tokens[start:stop] for start, stop in pairwise(stops.tolist())]
