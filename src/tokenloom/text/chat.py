"""Tokenizing conversations through a chat template, with a loss mask that covers the assistant's turns."""

import contextlib
import datetime
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.sources.text.chats import Chat, Message
from tokenloom.text.template import GENERATION_END, GENERATION_START, MARK, PLAIN_TEMPLATE, TRAINING_DATE, Template
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, is_unicode

_MAX_GENERATION_PROMPT = 32  # This many of its characters may be absent from the finished conversation.


class ChatFormat:
    """A tokenizer with its chat template. Text in a message that spells a special token stays plain text."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date = TRAINING_DATE) -> None:
        if not isinstance(tokenizer, JsonTokenizer):
            raise InputError("Chats need a built-in tokenizer or a tokenizer.json, not an object of your own.")
        own, eos = tokenizer.conventions, str(tokenizer.backend.id_to_token(tokenizer.eot_id))
        self._tokenizer = tokenizer
        self._template = Template(own.template or PLAIN_TEMPLATE, eos, own.bos_token or "", date)
        self._parser = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())  # This one does parse special tokens.
        if eos not in self._specials():
            self._parser.add_special_tokens([eos])
        self._special = re.compile("|".join(map(re.escape, sorted(self._specials(), key=len, reverse=True))))

    def prompt(self, chat: Chat) -> list[int]:
        """The ids of the conversation and of the generation prompt, after which the assistant's next turn comes."""
        text = self._template.render(self._escape(chat.messages), self._escape(chat.tools), add_generation_prompt=True)
        return self._encode(text.replace(GENERATION_START, "").replace(GENERATION_END, ""))[0]

    def example(self, chat: Chat) -> tuple[list[int], NDArray[np.bool_]]:
        """The ids of a whole conversation, and its loss mask, which covers the assistant's text and end of turn."""
        messages, tools = self._escape(chat.messages), self._escape(chat.tools)
        text = self._template.render(messages, tools)
        if GENERATION_START in text:  # The template marks the loss mask itself, with {% generation %} blocks.
            pieces = re.split(f"{re.escape(GENERATION_START)}|{re.escape(GENERATION_END)}", text)
            require(len(pieces) % 2, "the model's chat template leaves a generation block open.")
            text, spans = "".join(pieces), np.cumsum([len(piece) for piece in pieces])[:-1].reshape(-1, 2).tolist()
        else:
            turns = (i for i, message in enumerate(messages) if i and message["role"] == "assistant")
            spans = [self._span(text, messages[: i + 1], tools) for i in turns]
        ids, offsets = self._encode(text)
        scored = np.zeros(len(ids), bool)
        if chat.last_only:
            spans = spans[-1:]
        for start, stop in spans:
            scored |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        return ids, scored

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that closes a reply. A base model, such as Qwen's, does not list it among its EOS ids."""
        with contextlib.suppress(InputError):
            ids, scored = self.example(Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]))
            for token in reversed(np.array(ids)[scored].tolist()):
                text = self._tokenizer.decode([token])
                if text.strip():
                    return token if text in self._specials() and token != self._tokenizer.unknown_id else None
        return None

    def _span(self, text: str, messages: Sequence[Message], tools: Any) -> tuple[int, int]:
        """Where the last of these messages lies in the text of the whole conversation."""
        header = self._template.render(messages[:-1], tools, add_generation_prompt=True)
        until = self._template.render(messages, tools)
        start = common_prefix_length(header, text)
        require(len(header) - start <= _MAX_GENERATION_PROMPT, "the model's chat template rewrites earlier turns.")
        # The turn ends with the first of the special tokens that close the text so far.
        ending = re.search(rf"({self._special.pattern})(?:\s|{self._special.pattern})*$", until[start:])
        if ending and ending[1] in text[start:]:
            return start, text.index(ending[1], start) + len(ending[1])
        return start, common_prefix_length(until, text)

    def _encode(self, text: str) -> tuple[list[int], NDArray[np.int64]]:
        """The ids of a rendered conversation, and the span of characters that each covers."""
        require(is_unicode(text), "it is not valid Unicode text.")
        if MARK not in text:
            whole = self._parser.encode(text, add_special_tokens=False)
            return whole.ids, np.array(whole.offsets, np.int64).reshape(-1, 2)
        ids: list[int] = []
        offsets, start = [], 0
        for number, piece in enumerate(re.split(f"({self._special.pattern})", text)):
            encoder = self._parser if number % 2 else self._tokenizer.backend  # Odd pieces are the template's tokens.
            own = encoder.encode(piece.replace(MARK, ""), add_special_tokens=False)
            unmarked = np.ones(len(piece) + 1, bool)
            for mark in re.finditer(MARK, piece):
                unmarked[mark.start() : mark.end()] = False
            offsets.append(start + np.flatnonzero(unmarked)[np.array(own.offsets, np.int64).reshape(-1, 2)])
            ids, start = ids + own.ids, start + len(piece)
        return ids, np.concatenate(offsets)

    def _escape(self, value: Any) -> Any:
        """A copy with a marker inside any text that spells a special token, so that it is not parsed as one."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + MARK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        return [self._escape(each) for each in value] if isinstance(value, list | tuple) else value

    def _specials(self) -> list[str]:
        return [token.content for token in self._parser.get_added_tokens_decoder().values() if token.special]


def common_prefix_length(first: Any, second: Any) -> int:
    """The length of the common prefix of two strings or two lists."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (These are not paths.)
