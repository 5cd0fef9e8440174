"""A chat template, and the form in which it wants its messages. Templates do not declare that, so they are probed."""

import datetime
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.text.messages import Message
from tokenloom.text.sandbox import compile_template

DEFAULT_TEMPLATE = (
    "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content | trim }}\n</think>\n\n{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
TRAINING_DATE = datetime.date(2025, 1, 1)  # Some templates insert the date, which must not change a run.

MARK = secrets.token_hex(8)  # A marker that no user's text contains.
GENERATION_START, GENERATION_END = f"{MARK}(", f"){MARK}"  # These enclose the text of a {% generation %} block.
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")

PROBE = f"probe{secrets.token_hex(4)}"  # Where this text appears in a rendering shows what a template did with it.
QUESTION: Message = {"role": "user", "content": "a"}


class Template:
    """A chat template, with the variables and helpers that transformers gives it."""

    def __init__(self, source: str, eos: str, bos: str = "", date: datetime.date = TRAINING_DATE) -> None:
        helpers = {"strftime_now": date.strftime, "eos_token": eos, "bos_token": bos}
        self.source = source
        self._render = compile_template(_GENERATION.sub(_as_mark, source), helpers)
        self._reasoning_keys = [key for key in ("reasoning", "thinking") if re.search(rf"""[.'"]{key}\b""", source)]

    def render(
        self,
        messages: Sequence[Message],
        tools: Any,
        add_generation_prompt: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """`arguments` are further variables, such as `enable_thinking`."""
        variables = {"documents": None, **(arguments or {}), "messages": list(map(self._adapt, messages))}
        return self._render(variables | {"tools": tools, "add_generation_prompt": add_generation_prompt})

    @cached_property
    def never_rendered(self) -> set[str]:
        """What this template always leaves out. The keys of `probes` are the kinds."""
        call, answer = calling("f", {}), {"role": "assistant", "content": "b"}
        function = {"name": PROBE, "description": "d", "parameters": {"type": "object", "properties": {}}}
        probes: dict[str, tuple[list[Message], Any]] = {
            "system": ([{"role": "system", "content": PROBE}, QUESTION, answer], None),
            "tool": ([QUESTION, call, {"role": "tool", "content": PROBE, "tool_call_id": "123456789"}, answer], None),
            "tool_calls": ([QUESTION, calling(PROBE, {})], None),
            "reasoning_key": ([QUESTION, answer | {"reasoning_content": PROBE}], None),
            "tools": ([QUESTION, answer], [{"type": "function", "function": function}]),
        }
        missing = set()
        for kind, (messages, tools) in probes.items():
            with suppress(InputError):  # A template that refuses something does not drop it.
                if PROBE not in self.render(messages, tools):
                    missing.add(kind)
        return missing

    def _adapt(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = message | dict.fromkeys(self._reasoning_keys, message["reasoning_content"])
        return _in_form(message, *self._tool_call_form) if "tool_calls" in message else message

    @cached_property
    def _tool_call_form(self) -> tuple[bool, bool]:
        """The first form of a tool call whose arguments this template writes, and not as a Python `repr`."""
        for null_content, json_string in product((False, True), repeat=2):
            messages = [QUESTION, _in_form(calling("f", {"key": PROBE}), null_content, json_string)]
            with suppress(InputError):
                text = self._render({"messages": messages, "tools": None, "add_generation_prompt": False})
                if PROBE in text and "{'key'" not in text:
                    return null_content, json_string
        return False, False


def unmarked(text: str) -> str:
    """A rendering without the marks of its {% generation %} blocks."""
    return text.replace(GENERATION_START, "").replace(GENERATION_END, "")


def _as_mark(tag: re.Match[str]) -> str:
    """A {% generation %} tag as a block that writes a mark, and strips the space around it as the tag would."""
    before, closing, after = tag.groups()
    return f"{{%{before} if true %}}{GENERATION_END if closing else GENERATION_START}{{% endif {after}%}}"


def calling(name: str, arguments: dict[str, Any]) -> Message:
    """An assistant's turn that is one tool call."""
    call = {"type": "function", "id": "123456789", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _in_form(message: Message, null_content: bool, json_string: bool) -> Message:
    """A turn with tool calls, with null for an empty content, or with the arguments as a JSON string."""
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if json_string and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls, "content": message["content"] or (None if null_content else "")}
