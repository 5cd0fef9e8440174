"""Reading tool calls back out of a model's reply. How a chat template writes a call is found by probing it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenloom.core.errors import InputError
from tokenloom.sources.text.messages import Message
from tokenloom.text.replies import Replies, common_prefix_length
from tokenloom.text.template import PROBE, QUESTION, calling, unmarked

_PROBED_CALL = re.compile(rf'(\{{\s*"name":)(\s*)"{PROBE}"(,\s*"(\w+)":)\s*\{{\s*"key":\s*1\s*\}}\s*\}}')


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with the function's name and its arguments, which may stand between two tags."""

    opening: str
    closing: str
    arguments_key: str
    preamble: str
    """What every reply begins with, such as an empty <think> block."""
    before_name: str
    """The text from there to the colon before the first function's name."""
    around_name: tuple[str, str]
    """What stands on each side of the quoted name, from there to the colon before the arguments."""

    def beginning(self, name: str | None) -> str:
        """The start of a reply that makes the model call this function, or with None any."""
        return self.before_name + (json.dumps(name).join(self.around_name) if name else "")


def find_call_format(replies: Replies) -> CallFormat | None:
    """None if the template leaves calls out, or writes them in another way, such as XML."""

    def written(turn: Message) -> str:
        prompt = unmarked(replies.template.render([QUESTION], None, add_generation_prompt=True))
        return "".join(piece.text for piece in replies.find(prompt, [QUESTION], turn, None).pieces)

    try:
        plain = written({"role": "assistant", "content": PROBE})
        with_call = written(calling(PROBE, {"key": 1}))
    except InputError:
        return None
    if not (found := _PROBED_CALL.search(with_call)):
        return None
    before, after = with_call[: found.start()], with_call[found.end() :]
    preamble = before[: common_prefix_length(before, plain.partition(PROBE)[0])]
    opening = before.removeprefix(preamble)
    closing = after.removesuffix(replies.end_of_turn or "")
    return CallFormat(opening.strip(), closing.strip(), found[4], preamble, opening + found[1], (found[2], found[3]))


class CallParser:
    """Splits a reply into its content and its calls as it is streamed. What is not a sound call stays content."""

    def __init__(self, format: CallFormat, names: Collection[str], beginning: str = "") -> None:
        self._format, self._names = format, names
        self._marker = format.opening or "{"
        self._held = beginning

    def push(self, text: str) -> str:
        """The content that can be sent now. All is held back from the first place where a call may begin."""
        held = self._held + text
        starts = (i for i in range(len(held)) if self._marker.startswith(held[i : i + len(self._marker)]))
        content = held[: next(starts, len(held))].rstrip()
        self._held = held[len(content) :]
        return content

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the content, and the calls."""
        content, calls = "", []
        before, marker, rest = self._held.partition(self._marker)
        while marker:
            if parsed := self._parse(rest if self._format.opening else marker + rest):
                content, rest = content + before.rstrip(), parsed[1]
                calls.append(parsed[0])
            else:
                content += before + marker
            before, marker, rest = rest.partition(self._marker)
        return content + (before.rstrip() if calls else before), calls

    def _parse(self, text: str) -> tuple[ToolCall, str] | None:
        """The call that `text` begins with, and the text after its closing tag."""
        text = text.lstrip()
        with suppress(ValueError, RecursionError, AttributeError, TypeError):
            value, end = json.JSONDecoder().raw_decode(text)
            name = value.get("name")
            arguments = value.get(self._format.arguments_key, {})
            if name in self._names and isinstance(arguments, dict):
                rest = text[end:]
                is_closed = rest.lstrip().startswith(self._format.closing)
                return ToolCall(name, arguments), rest.replace(self._format.closing, "", 1) if is_closed else rest
        return None
