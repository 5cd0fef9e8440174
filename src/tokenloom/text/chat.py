"""Tokenizing conversations through a chat template, with a loss mask that covers the assistant's turns.

Each scored turn follows exactly the ids that `prompt` gives for the turns before it, which is what the model reads at
inference. Turns share one sequence for as long as that holds. Where a template rewrites the past, a new one begins.
"""

import datetime
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.messages import Chat, Message
from tokenloom.text.replies import Piece, Replies
from tokenloom.text.special_tokens import SpecialTokens
from tokenloom.text.swallowed import note_swallowed
from tokenloom.text.template import DEFAULT_TEMPLATE, QUESTION, TRAINING_DATE, Template, unmarked
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer
from tokenloom.text.tool_calls import CallFormat, find_call_format

log = logging.getLogger(__name__)


@dataclass
class ChatSequence:
    """Token ids, their loss mask with a byte for each, and the text that they spell."""

    ids: list[int] = field(default_factory=list)
    scored: bytearray = field(default_factory=bytearray)
    text: str = ""

    def continues_in(self, ids: list[int]) -> bool:
        return ids[: len(self.ids)] == self.ids

    def extend_to(self, ids: list[int], text: str, scored: bool) -> None:
        self.scored += bytes([scored]) * (len(ids) - len(self.ids))
        self.ids, self.text = ids, text


class ChatFormat:
    """A tokenizer with its chat template. Text in a message that spells a special token stays plain text."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date = TRAINING_DATE) -> None:
        if not isinstance(tokenizer, JsonTokenizer):
            raise InputError("Chats need a built-in tokenizer or a tokenizer.json, not an object of your own.")
        self._tokenizer = tokenizer
        self._special = SpecialTokens(tokenizer)
        own = tokenizer.conventions

        def replies(source: str) -> Replies:
            return Replies(Template(source, self._special.eos, own.bos_token or "", date), self._special.pattern)

        self._without_tools = replies(own.template or DEFAULT_TEMPLATE)
        self._with_tools = replies(own.tool_template) if own.tool_template else self._without_tools

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that closes a reply. A base model, such as Qwen's, does not list it among its EOS ids."""
        text = self._without_tools.end_of_turn
        token = self._tokenizer.backend.token_to_id(text) if text else None
        return None if token == self._tokenizer.unknown_id else token

    @cached_property
    def call_format(self) -> CallFormat | None:
        return find_call_format(self._with_tools)

    def prompt(self, chat: Chat, arguments: Mapping[str, Any] | None = None) -> list[int]:
        """The ids of the conversation and of the generation prompt, after which the assistant's next turn comes."""
        return self.encode(self.prompt_text(chat, arguments))

    def encode(self, text: str) -> list[int]:
        """The ids of text that begins with what `prompt_text` gave. The template's special tokens are parsed."""
        return self._special.encode(text)

    def prompt_text(
        self, chat: Chat, arguments: Mapping[str, Any] | None = None, warn: Callable[[str], None] = log.warning
    ) -> str:
        """`warn` is told of whatever the template does not use."""
        replies, messages, tools = self._escaped(chat)
        given = {message["role"] for message in messages} | {key for message in messages for key in message}
        if lost := replies.template.never_rendered & (given | ({"tools"} if tools else set())):
            warn(f"This model's chat template leaves out the conversation's {' and '.join(sorted(lost))}.")
        if unread := [name for name in arguments or () if name not in replies.template.source]:
            warn(f"This model's chat template never reads {', '.join(unread)}.")
        return unmarked(replies.template.render(messages, tools, True, self._special.escape(dict(arguments or {}))))

    def sequences(self, chat: Chat, notes: Notes) -> list[ChatSequence]:
        """The training sequences of a conversation. There are none if it has no turn to score."""
        replies, messages, tools = self._escaped(chat)
        turns = _turns_to_score(chat, replies.template, notes)
        if not turns:
            return []
        if self._is_formatted(messages, replies):
            return [self._formatted_sequence(messages, replies)]
        sequences = [ChatSequence()]
        for turn in turns:
            prompt = unmarked(replies.template.render(messages[:turn], tools, add_generation_prompt=True))
            reply = replies.find(prompt, messages[:turn], messages[turn], tools)
            ids = self._special.encode(prompt)
            if not (sequences[-1].continues_in(ids) and reply.rendering.startswith(sequences[-1].text)):
                sequences.append(ChatSequence())
            sequences[-1].extend_to(ids, prompt, scored=False)
            for piece in reply.pieces:
                self._append(sequences[-1], piece)
        if sequences[-1].continues_in(ids := self._special.encode(reply.rendering)):  # It adds a line break at most.
            sequences[-1].extend_to(ids, reply.rendering, scored=False)

        text = "".join(sequence.text for sequence in sequences)
        note_swallowed(messages[: turns[-1] + 1], tools, text, replies.template.never_rendered, notes)
        self._special.note_spelled(_spoken_text(chat.messages), "conversation", notes)
        if not replies.end_of_turn:
            notes.warn(
                "conversation(s) have replies that end in no special token, so the model will not learn to stop. "
                "Have the template write {{ eos_token }} after each. If it writes a marker there, add that token with "
                "--tokenizer.special-tokens."
            )
        return sequences

    def _is_formatted(self, messages: Sequence[Message], replies: Replies) -> bool:
        """Whether this is a prompt that the template has formatted already, and its answer."""
        parses, end = self._tokenizer.conventions.parse_special_tokens, replies.end_of_turn
        return bool(parses and end and len(messages) == 2 and end in messages[0]["content"])

    def _formatted_sequence(self, messages: Sequence[Message], replies: Replies) -> ChatSequence:
        """The prompt and the answer as they are, with the BOS and the end of the turn that the template would give."""
        bos = self._tokenizer.conventions.bos_token or ""
        end = str(replies.end_of_turn)
        bos = bos if replies.template.render([QUESTION], None).startswith(bos) else ""
        prompt = bos + messages[0]["content"].removeprefix(bos)
        sequence = ChatSequence()
        sequence.extend_to(self._special.encode(prompt), prompt, scored=False)
        self._append(sequence, Piece(messages[1]["content"].rstrip().removesuffix(end) + end, scored=True))
        return sequence

    def _append(self, sequence: ChatSequence, piece: Piece) -> None:
        ids = self._special.encode(text := sequence.text + piece.text)
        if not sequence.continues_in(ids):  # A token would span the seam, where at inference the prompt's ids end.
            ids = sequence.ids + self._special.encode(piece.text)
        sequence.extend_to(ids, text, piece.scored)

    def _escaped(self, chat: Chat) -> tuple[Replies, list[Message], Any]:
        messages = list(map(self._special.escape_message, chat.messages))
        return self._with_tools if chat.tools else self._without_tools, messages, self._special.escape(chat.tools)


def _turns_to_score(chat: Chat, template: Template, notes: Notes) -> list[int]:
    """The positions of the assistant's turns that can be trained on. The others are counted."""
    turns = []
    for position, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        if position in chat.context_only:
            notes.remark("assistant turn(s) are context only: they are in a prompt, or marked as not to train on.")
        elif position == 0:
            notes.warn("assistant turn(s) open their conversation, so they have no prompt and are not scored.")
        elif "tool_calls" in message and "tool_calls" in template.never_rendered:
            notes.warn("assistant turn(s) are not scored, as the chat template cannot write their tool calls.")
        else:
            turns.append(position)
    if not turns:
        notes.warn("conversation(s) have no assistant turn to score, and are left out.")
    elif trailing := len(chat.messages) - 1 - turns[-1]:
        notes.warn("turn(s) come after the last scored turn of their conversation, and are left out.", trailing)
    return turns


def _spoken_text(messages: Sequence[Message]) -> str:
    """The conversation's text, without the <think> tags that an assistant's turn may hold."""
    return "\n".join(message["content"] for message in messages).replace("<think>", "").replace("</think>", "")
