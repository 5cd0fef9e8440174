"""Special tokens in text. Those of a chat template are parsed, and those that a user's text spells are not."""

import re
from itertools import pairwise
from typing import Any

import tokenizers

from tokenloom.core.errors import require
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.messages import Message
from tokenloom.text.template import MARK
from tokenloom.text.tokenizer import JsonTokenizer, is_unicode

_THINK_TAGS = ("<think>", "</think>")
_USUAL_MARKER = r"<[|｜][^\s|｜]{1,40}[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]"
_CACHED_CHARACTERS = 1 << 20


class SpecialTokens:
    """The special tokens of a tokenizer, and the encoding of rendered conversations."""

    def __init__(self, tokenizer: JsonTokenizer) -> None:
        self._plain = tokenizer.backend
        self._parses = tokenizer.conventions.parse_special_tokens
        self._parser = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())  # This one does parse them.
        self.eos = str(tokenizer.backend.id_to_token(tokenizer.eot_id))
        added = list(self._parser.get_added_tokens_decoder().values())
        if not any(token.special and token.content == self.eos for token in added):
            self._parser.add_special_tokens([self.eos])
            added = list(self._parser.get_added_tokens_decoder().values())
        specials = [token for token in added if token.special]
        self.pattern = _any_of([token.content for token in specials])
        self._parsed = {token.content for token in added if self._parses or not token.special}
        self._spelled = re.compile(f"{self.pattern.pattern}|{_USUAL_MARKER}")
        # Text before one of these is tokenized alike whatever follows, and so is the text from there on.
        self._barrier = _any_of([t.content for t in specials if not (t.lstrip or t.normalized or t.single_word)])
        self._cache: dict[str, list[int]] = {}
        self._cached_characters = 0

    def note_spelled(self, text: str, what: str, notes: Notes) -> bool:
        """Count a text that spells a special token, or what looks like one, and will have it as plain characters."""
        spelled = next((found[0] for found in self._spelled.finditer(text) if found[0] not in self._parsed), None)
        if spelled is None:
            return False
        advice = "--tokenizer.parse-special-tokens parses them."
        if not self.pattern.fullmatch(spelled):
            spelled = re.sub("(?<=^<[|｜]).*(?=..$)", "...", spelled)  # As <|...|>, all such markers share one note.
            advice = f"Add them with --tokenizer.special-tokens, and {advice}"
        notes.warn(f"{what}(s) spell special tokens such as {spelled!r}, and have them as plain characters. {advice}")
        return True

    def escape_message(self, message: Message) -> Message:
        """The assistant's <think> tags are its own tokens, and templates look for them."""
        return self.escape(message, _THINK_TAGS if message["role"] == "assistant" else ())

    def escape(self, value: Any, kept: tuple[str, ...] = ()) -> Any:
        """A copy with a marker inside any text that spells a special token, so that it is not parsed as one."""
        if self._parses:
            return value
        if isinstance(value, str):
            return self.pattern.sub(lambda m: m[0] if m[0] in kept else m[0][0] + MARK + m[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each, kept) for key, each in value.items()}
        return [self.escape(each) for each in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered conversation.

        Each turn is encoded with all that came before it. So the text is cut before its special tokens, and the
        ids of recent segments are remembered.
        """
        cuts = [0, *(found.start() for found in self._barrier.finditer(text)), len(text)]
        ids: list[int] = []
        for start, stop in pairwise(cuts):
            segment = text[start:stop]
            ids += self._cache.get(segment) or self._encode_segment(segment)
        return ids

    def _encode_segment(self, segment: str) -> list[int]:
        require(is_unicode(segment), "it is not valid Unicode text.")
        ids: list[int] = []
        pieces = re.split(f"({self.pattern.pattern})", segment) if MARK in segment else ["", segment]
        for number, piece in enumerate(pieces):
            encoder = self._parser if number % 2 else self._plain  # Only the odd pieces hold the template's tokens.
            if piece:
                ids += encoder.encode(piece.replace(MARK, ""), add_special_tokens=False).ids
        self._cached_characters += len(segment)
        if self._cached_characters > _CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, len(segment)
        self._cache[segment] = ids
        return ids


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
