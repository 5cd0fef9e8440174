"""The text that a model must write for an assistant's turn, after the prompt that it gets at inference.

Mostly that is what the template adds to the prompt. But some templates rewrite the earlier turns once another follows,
some open a <think> block in the generation prompt alone, and some strip the reasoning from every finished turn.
"""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tokenloom.core.errors import InputError, require
from tokenloom.sources.text.messages import Message, split_reasoning
from tokenloom.text.template import GENERATION_END, GENERATION_START, PROBE, QUESTION, Template, unmarked

_GENERATION_MARK = re.compile(f"{re.escape(GENERATION_START)}|{re.escape(GENERATION_END)}")
_OPENING_TAG = re.compile(r"\A\s*<think>\s*")
_EMPTY_BLOCK = re.compile(r"\A\s*<think>\s*</think>\s*")
_MAX_CLOSING = 400  # The special tokens that close a turn lie within this many characters of its end.
_ANSWER: Message = {"role": "assistant", "content": PROBE}


class Piece(NamedTuple):
    text: str
    scored: bool


class Reply(NamedTuple):
    pieces: list[Piece]
    """The turn, up to its end-of-turn token. Only {% generation %} blocks can leave a part of it unscored."""
    rendering: str
    """The template's own text of the conversation up to and with this turn."""


class Replies:
    """`special` matches the tokenizer's special tokens."""

    def __init__(self, template: Template, special: re.Pattern[str]) -> None:
        self.template, self._special = template, special
        self._closing = re.compile(rf"(?:{special.pattern})(?:\s|{special.pattern})*\Z")

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that closes a plain reply."""
        try:
            rendering = self.template.render([QUESTION, _ANSWER], None)
        except InputError:
            return None
        return next(iter(self._closing_tokens(unmarked(rendering))), None)

    def find(self, prompt: str, history: Sequence[Message], turn: Message, tools: Any) -> Reply:
        """The reply that is `turn`, after the `prompt` that the template makes of `history`."""
        reasoning, answer = split_reasoning(turn)
        prompt_end = prompt[-_MAX_CLOSING:].rstrip()
        if prompt_end.endswith("</think>"):  # The template has thinking turned off, so no reasoning can follow.
            turn = {key: value for key, value in turn.items() if key != "reasoning_content"} | {"content": answer}
            reasoning = ""
        marked = self.template.render([*history, turn], tools)
        rendering, start = unmarked(marked), len(prompt)
        if not rendering.startswith(prompt):
            marked, start = self._render_alone(turn, tools)
        pieces = _marked_pieces(marked, start) if GENERATION_START in marked else [self._up_to_its_end(marked[start:])]
        text = "".join(piece.text for piece in pieces)
        # A short reasoning may stand in the answer by chance, so the text alone does not tell that it was written.
        if "reasoning_content" in turn:
            is_written = reasoning in text and "reasoning_key" not in self.template.never_rendered
        else:
            is_written = reasoning in text.rpartition("</think>")[0]
        completed = _with_reasoning(text, "" if is_written else reasoning, is_open=prompt_end.endswith("<think>"))
        return Reply(pieces if completed == text else [Piece(completed, True)], rendering)

    def _render_alone(self, turn: Message, tools: Any) -> tuple[str, int]:
        """The turn after a bare question, free of the history, and the offset at which its own text begins."""
        prompt = unmarked(self.template.render([QUESTION], tools, add_generation_prompt=True))
        marked = self.template.render([QUESTION, turn], tools)
        if unmarked(marked).startswith(prompt):
            return marked, len(prompt)
        # Look for as much of the generation prompt as a finished turn has. The probe keeps a turn that happens to
        # begin like the rest of that prompt from losing its beginning.
        header = prompt[common_prefix_length(prompt, unmarked(self.template.render([QUESTION], tools))) :]
        before = unmarked(self.template.render([QUESTION, _ANSWER], tools)).partition(PROBE)[0]
        while header not in before:
            header = header[:-1]
        return marked, common_prefix_length(before[: before.rindex(header) + len(header)], unmarked(marked))

    def _up_to_its_end(self, text: str) -> Piece:
        """Cut off what follows the end of the turn: a line break, or an EOS that closes the whole conversation."""
        end = self.end_of_turn
        if not end or end not in text:  # A tool call may end in a token of its own.
            end = next(reversed(self._closing_tokens(text)), None)
        return Piece(text[: text.rindex(end) + len(end)] if end else text, True)

    def _closing_tokens(self, text: str) -> list[str]:
        closing = self._closing.search(text[-_MAX_CLOSING:])
        return self._special.findall(closing[0]) if closing else []


def common_prefix_length(*sequences: Any) -> int:
    """The length of the common prefix of strings, or of lists."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071 (These are not paths.)


def _marked_pieces(marked: str, start: int) -> list[Piece]:
    """The text from `start` to the end of the last {% generation %} block. Those blocks are the loss mask."""
    texts = _GENERATION_MARK.split(marked)
    require(len(texts) % 2, "the model's chat template leaves a generation block open.")
    pieces = []
    for number, text in enumerate(texts[:-1]):
        if text[start:]:
            pieces.append(Piece(text[start:], scored=number % 2 == 1))
        start = max(0, start - len(text))
    return pieces


def _with_reasoning(text: str, reasoning: str, is_open: bool) -> str:
    """Put back the reasoning, if the template has left any out. `is_open` says that the prompt ends in <think>."""
    if is_open:
        text = _OPENING_TAG.sub("", text)
        if "</think>" not in text:
            return f"{reasoning}\n</think>\n\n{text.lstrip()}"
        return reasoning + text
    if not reasoning:
        return text
    return f"<think>\n{reasoning}\n</think>\n\n{_EMPTY_BLOCK.sub('', text).lstrip()}"
