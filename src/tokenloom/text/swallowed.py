"""Finding the parts of a conversation that its chat template leaves out of the training text."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.messages import Message, split_reasoning

_KINDS = {
    "system": "system turn(s)",
    "user": "user turn(s)",
    "assistant": "text(s) of the assistant",
    "reasoning": "reasoning text(s)",
    "tool": "tool result(s)",
    "tool_calls": "tool call(s)",
    "tools": "definition(s) of tools",
}


def note_swallowed(messages: Sequence[Message], tools: Any, text: str, never_rendered: set[str], notes: Notes) -> None:
    """Count each part of the conversation that is not in `text`.

    A short part may stand in the text by chance, so the kinds in `never_rendered` count whatever they say.
    """
    if names := sum(message["role"] != "tool" and message.get("name", "") not in text for message in messages):
        notes.warn("name(s) of speakers are left out by the chat template.", names)
    for kind, part in _parts(messages, tools):
        # A template may write a text as a JSON string.
        if kind in never_rendered or (part not in text and json.dumps(part, ensure_ascii=False)[1:-1] not in text):
            notes.warn(
                f"{_KINDS[kind]} are left out by the chat template. --tokenizer.chat-template default keeps them."
            )


def _parts(messages: Sequence[Message], tools: Any) -> Iterator[tuple[str, str]]:
    for tool in tools or ():
        function = tool.get("function")
        yield "tools", str(function.get("name", "")) if isinstance(function, dict) else ""
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "assistant":
            reasoning, content = split_reasoning(message)
            yield "reasoning", reasoning
        if content.strip():
            yield role, content.strip()
        for call in message.get("tool_calls", ()):
            yield "tool_calls", call["function"]["name"]
