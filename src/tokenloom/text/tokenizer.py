"""The `Tokenizer` protocol, and the built-in tokenizers. Each of ours is a standard `tokenizer.json`."""

import json
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.core.fingerprints import fingerprint
from tokenloom.text.words import WordEncoder, word_separators

END_OF_TEXT = "<|endoftext|>"

_BY_WORDS_FROM_CHARACTERS = 1 << 19  # In less text, the words do not repeat enough to pay for importing pyarrow.
_GROUP_TEXTS = 4096  # `tokenizers` takes about 100 bytes for each token until its ids are read out.


class Tokenizer(Protocol):
    """What training and generation need of a tokenizer. Ids lie in range(vocab_size)."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def eot_id(self) -> int:
        """The end-of-text (EOS) token, which ends every document."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


@dataclass(frozen=True)
class Conventions:
    """What a pretrained model declares beside its tokenizer.json: its chat template, BOS token and EOS ids."""

    template: str | None = None
    bos_token: str | None = None
    stop_ids: tuple[int, ...] = ()
    tool_template: str | None = None
    """The template named tool_use, which takes the place of `template` in a conversation with tools."""
    parse_special_tokens: bool = False


class JsonTokenizer:
    """Any `tokenizers.Tokenizer`, such as a fitted BPE or one from the hub."""

    kind = "bpe"

    def __init__(self, backend: tokenizers.Tokenizer, eot_id: int, conventions: Conventions | None = None) -> None:
        # A published tokenizer may be set to truncate or pad its input, which would lose text silently.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.eot_id, self.conventions = eot_id, conventions or Conventions()
        backend.encode_special_tokens = not self.conventions.parse_special_tokens  # If true, they stay plain text.
        self.stop_ids = {eot_id, *self.conventions.stop_ids}
        ids = backend.get_vocab().values()
        self.vocab_size = max(ids, default=0) + 1
        require(self.vocab_size <= len(ids) + (1 << 20), "The tokenizer's ids lie far beyond its number of tokens.")
        check_eot(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend, self.eot_id, self.conventions)  # Pickling the backend loses the flags above.

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        if sum(map(len, texts)) >= _BY_WORDS_FROM_CHARACTERS and self._word_encoder:
            return self._word_encoder(texts)
        ids, offsets = self._encode_joined(texts)
        return [ids[start:stop] for start, stop in pairwise(offsets.tolist())]

    def _encode_joined(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """The ids of all the texts in a row, and the offsets between the texts."""
        ids, offsets = array("I"), [0]
        for start in range(0, len(texts), _GROUP_TEXTS):
            for encoding in self.backend.encode_batch_fast(
                texts[start : start + _GROUP_TEXTS], add_special_tokens=False
            ):
                ids.fromlist(encoding.ids)
                offsets.append(len(ids))
        return np.frombuffer(ids, np.uint32), np.array(offsets, np.int64)

    @cached_property
    def _word_encoder(self) -> WordEncoder | None:
        separators = word_separators(self.backend, self.conventions.parse_special_tokens)
        return WordEncoder(separators, self._encode_joined) if separators else None

    @cached_property
    def token_bytes(self) -> NDArray[np.int64] | None:
        """The UTF-8 bytes of each token's text, if the tokenizer is byte-level and so spells a byte as a character."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return None
        return np.array([len(self.backend.id_to_token(index) or "") for index in range(self.vocab_size)])

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def agrees_with(self, other: "JsonTokenizer") -> bool:
        """Whether the two are the same, apart from tokens that were added to one of them."""
        smaller, larger = sorted((self, other), key=lambda each: each.vocab_size)
        shared = smaller.backend.get_vocab().items()
        added = larger.backend.get_added_tokens_decoder()
        only_added = all(token in added for token in range(smaller.vocab_size, larger.vocab_size))
        return self.eot_id == other.eot_id and only_added and shared <= larger.backend.get_vocab().items()

    @cached_property
    def opening(self) -> list[int]:
        """The special ids that the tokenizer puts before a text, such as Llama's BOS token."""
        marked = self.backend.encode("a")
        return marked.ids[: [*marked.special_tokens_mask, 0].index(0)]

    @cached_property
    def unknown_id(self) -> int | None:
        """The token that stands for text outside the vocabulary, if there is one."""
        model = json.loads(self.backend.to_str())["model"]
        return self.backend.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the meaning of any id does."""
        return fingerprint([sorted(self.backend.get_vocab().items()), self.eot_id])


class ByteTokenizer(JsonTokenizer):
    """Each UTF-8 byte is its own id. It encodes as its `tokenizer.json` does, but through numpy."""

    kind = "byte"

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        if self.conventions.parse_special_tokens:
            return super().encode_batch(texts)
        return [np.frombuffer(text.encode(), dtype=np.uint8).astype(np.uint32) for text in texts]


class CharTokenizer(JsonTokenizer):
    """One id for each character seen in fitting, and one for all others. It encodes through numpy."""

    kind = "char"

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        if self.conventions.parse_special_tokens:
            return super().encode_batch(texts)
        return [self._ids[code_points(text)] for text in texts]

    @cached_property
    def _ids(self) -> NDArray[np.uint32]:
        table = np.full(0x110000, self.unknown_id, dtype=np.uint32)
        for token, index in self.backend.get_vocab().items():
            if len(token) == 1:
                table[ord(token)] = index
        return table


TOKENIZERS = {cls.kind: cls for cls in (JsonTokenizer, ByteTokenizer, CharTokenizer)}


@cache
def byte_alphabet() -> dict[str, int]:
    """The byte for each character of a byte-level token. A printable one is itself, and the others begin at U+0100."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (char for char in alphabet if ord(char) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def encode_batch(tokenizer: Tokenizer, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
    """Encode with any tokenizer. The ids of a user's own are checked against its vocabulary."""
    if isinstance(tokenizer, JsonTokenizer):
        return tokenizer.encode_batch(texts)
    encoded = [np.array(tokenizer.encode(text), dtype=np.int64) for text in texts]
    inside = all(((ids >= 0) & (ids < tokenizer.vocab_size)).all() for ids in encoded)
    require(inside, f"The tokenizer gave an id outside its vocabulary of {tokenizer.vocab_size}.")
    return [ids.astype(np.uint32) for ids in encoded]


def text_bytes(tokenizer: Tokenizer, ids: NDArray[np.uint32]) -> int:
    """The size in UTF-8 of the text that the ids stand for."""
    if isinstance(tokenizer, JsonTokenizer) and tokenizer.token_bytes is not None:
        return int(tokenizer.token_bytes[ids].sum())
    return len(tokenizer.decode(ids.tolist()).encode())


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The ids to continue from. An empty prompt is the start of a document."""
    require(is_unicode(prompt), "The prompt is not valid Unicode text.")
    ids, unknown = list(tokenizer.encode(prompt)), unknown_id(tokenizer)
    if unknown in ids:
        characters = ", ".join(repr(c) for c in dict.fromkeys(prompt) if unknown in tokenizer.encode(c))
        raise InputError(
            f"The prompt has characters that this model's tokenizer does not know: {characters}. "
            "Leave them out, or train with --tokenizer.kind bpe, which reads any text."
        )
    opening = opening_ids(tokenizer)
    return (ids if ids[: len(opening)] == opening else opening + ids) or [tokenizer.eot_id]


def encode_continuation(tokenizer: Tokenizer, prompt: str, continuation: str) -> tuple[list[int], list[int]]:
    """The ids of a prompt, as generation reads it, and the ids that go on from them to spell `continuation`."""
    ids = encode_prompt(tokenizer, prompt)
    whole = encode_prompt(tokenizer, prompt + continuation)
    # Some tokenizers put a space before any text, so the continuation is encoded alone only if a token spans the seam.
    return ids, whole[len(ids) :] if whole[: len(ids)] == ids else list(tokenizer.encode(continuation))


def is_unicode(text: str) -> bool:
    """False if the text has a lone surrogate, which JSON can spell and no tokenizer can encode."""
    return not re.search("[\ud800-\udfff]", text)


def unknown_id(tokenizer: Tokenizer) -> int | None:
    """The tokenizer's optional `unknown_id`."""
    return getattr(tokenizer, "unknown_id", None)


def opening_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokenizer's optional `opening`, such as a BOS token."""
    return list(getattr(tokenizer, "opening", ()))


def check_eot(tokenizer: Tokenizer) -> None:
    require(
        0 <= tokenizer.eot_id < tokenizer.vocab_size,
        f"The end-of-text id {tokenizer.eot_id} lies outside the vocabulary of {tokenizer.vocab_size}.",
    )
