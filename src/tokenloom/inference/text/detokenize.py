"""Incremental detokenization for streaming: it releases only whole characters, and no part of a stop string."""

import re
from collections.abc import Sequence

from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, byte_alphabet


def bytes_of_token(tokenizer: Tokenizer, token: int) -> bytes:
    """The UTF-8 that a token stands for in the middle of a text. It may be part of a character."""
    before = [tokenizer.eot_id]
    text = tokenizer.decode([*before, token])[len(tokenizer.decode(before)) :]
    if "\N{REPLACEMENT CHARACTER}" in text and isinstance(tokenizer, JsonTokenizer):
        spelling = str(tokenizer.backend.id_to_token(token))
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):  # This is SentencePiece's byte fallback.
            return bytes.fromhex(spelling[3:5])
        if set(spelling) <= byte_alphabet().keys():
            return bytes(byte_alphabet()[char] for char in spelling)
    return text.encode()


class Detokenizer:
    """The pieces that `push` and `flush` return join to the decoded tokens, up to the first stop."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Some tokenizers decode a token by what precedes it, dropping a space at the very start.
        self._before = list(prompt[-4:])
        self._waiting: list[int] = []  # Tokens that end inside a character.
        self._held = ""  # Text that may be the start of a stop string.
        self.stopped = False

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self._decode()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._waiting = self._waiting, []
        return self._release(self._held + text)

    def flush(self) -> str:
        """What is still held back, once no more tokens will come."""
        return "" if self.stopped else self._release(self._held + self._decode()) + self._held

    def _decode(self) -> str:
        known = len(self._tokenizer.decode(self._before))
        return self._tokenizer.decode(self._before + self._waiting)[known:]

    def _release(self, text: str) -> str:
        if not self._stops:
            return text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
