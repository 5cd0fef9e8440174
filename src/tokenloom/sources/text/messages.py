"""Convert messages and tool definitions, as data sets spell them, to the OpenAI format that chat templates take."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import Fields, as_flag, clean_text, is_null, normalize_name, parse_embedded
from tokenloom.sources.io.notes import Notes

Message = dict[str, Any]
"""It has "role" and "content", and may have "reasoning_content", "tool_calls", "name" and "tool_call_id"."""

REASONING_KEYS = ("reasoningcontent", "reasoning", "thinking")
_TRAIN_KEYS = (
    "weight",
    "lossweight",
    "lossscale",
    "loss",
    "lossmask",
    "steplossmask",
    "train",
    "training",
    "trainable",
    "learn",
)
_PARTLY = "marks a part of its text as not to train on, and only whole turns can be. Split it, or remove the mark."
_CALL_ROLES = ("functioncall", "toolcall")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "toolresponse", "functionresponse"), "tool"),
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Chat:
    """One conversation, with the definitions of the tools that the assistant may call."""

    messages: Sequence[Message]
    tools: list[Any] | None = None
    context_only: Sequence[int] = ()
    """The positions of the assistant's turns that lie outside the loss mask."""


class Turn(NamedTuple):
    message: Message
    trained: bool = True


def as_messages(value: Any, notes: Notes | None = None) -> list[Message]:
    """Validate and convert the messages of a prompt."""
    return [turn.message for turn in to_turns(value, notes or Notes())]


def to_turns(value: Any, notes: Notes) -> list[Turn]:
    """Validate and convert a list of messages, each of which may say whether it is trained on."""
    items = parse_embedded(value)
    require(isinstance(items, list | tuple) and items, "the messages must be a list with at least one.")
    turns: list[Turn] = []
    for number, item in enumerate(_with_tool_results_apart(items)):
        try:
            require(isinstance(item, Mapping), "is not an object with a role and a content.")
            fields = Fields(item)
            stored_role = fields.take("role", "from")
            message = _to_message(stored_role, fields, notes)
            turn = Turn(message, _is_trained(message, fields, notes))
        except InputError as error:
            raise InputError(f"message {number} {error}") from None
        fields.report_unused(notes, "message")
        # Some formats give each tool call a message of its own, where the model writes them all in one turn.
        is_bare_call = normalize_name(stored_role) in _CALL_ROLES and "reasoning_content" not in message
        if is_bare_call and turns and turns[-1].message["role"] == "assistant" and turns[-1].trained == turn.trained:
            turns[-1].message.setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            turns.append(turn)
    return turns


def to_tools(value: Any, key: str = "tools") -> list[Any] | None:
    """Validate tool definitions. One that is only a function, as in OpenAI's older `functions`, is wrapped."""
    tools = parse_embedded(value) or []
    tools = [tools] if isinstance(tools, Mapping) else tools
    require(isinstance(tools, list | tuple), f"its {key} must be a list, not {tools!r:.60}.")
    converted = []
    for tool in map(parse_embedded, tools):
        require(isinstance(tool, Mapping), f"each of its {key} must be an object, not {tool!r:.60}.")
        if "input_schema" in tool:  # This is Anthropic's name.
            tool = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
        converted.append(_without_nulls({"type": "function", "function": tool} if "name" in tool else tool))
    return converted or None


def to_text(value: Any) -> str:
    """Convert a string, a number or a list of strings to text with `\\n` line ends."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "".join(value)
    if isinstance(value, list | dict | bytes):
        raise InputError(f"holds {value!r:.60} where text is expected.")
    return "" if is_null(value) else clean_text(str(value))


def split_reasoning(message: Message) -> tuple[str, str]:
    """The reasoning of an assistant's turn and its answer. The reasoning may be a <think> block in the content."""
    thoughts, closing, answer = message["content"].partition("</think>")
    if closing and "reasoning_content" not in message:
        return thoughts.strip().removeprefix("<think>").strip(), answer.lstrip()
    return message.get("reasoning_content", "").strip(), message["content"]


def _with_tool_results_apart(items: Sequence[Any]) -> Iterator[Any]:
    """Anthropic's format has tool results as parts of a user's message, and OpenAI's as messages of their own."""
    for item in items:
        if not isinstance(item, Mapping) or not isinstance(parts := item.get("content"), list):
            yield item
            continue
        results = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_result"]
        for result in results:
            yield {key: value for key, value in result.items() if key != "type"} | {"role": "tool"}
        if not results or len(results) < len(parts):
            yield {**item, "content": [part for part in parts if part not in results]}


def _to_message(stored_role: Any, fields: Fields, notes: Notes) -> Message:
    role = _ROLES.get(normalize_name(str(stored_role)))
    if role is None:
        raise InputError(f"has the role {stored_role!r:.40}, not system, user, assistant or tool.")
    content = fields.take("content", "value", "parts")
    calls = parse_embedded(fields.take("toolcalls")) or []
    require(isinstance(calls, list | tuple), "has tool calls that are not a list.")
    if call := fields.take("functioncall"):
        calls = [*calls, {"function": parse_embedded(call)}]
    reasoning = to_text(fields.take(*REASONING_KEYS)) if role == "assistant" else ""
    require(calls or reasoning or content is not None, "has no content.")

    if normalize_name(stored_role) in _CALL_ROLES:
        if isinstance(content, str) and (block := _THINK_BLOCK.match(content)):
            reasoning, content = to_text(block[1]).strip(), content[block.end() :]
        parsed, content = parse_embedded(content) or [], ""
        calls = [*calls, *(parsed if isinstance(parsed, list) else [parsed])]
        require(calls, "has no tool call.")
    elif role == "tool" and not isinstance(content, str) and not _is_list_of_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content, thoughts, more_calls = _split_parts(content, role, notes)
        reasoning, calls = reasoning + thoughts, [*calls, *more_calls]

    message: Message = {"role": role, "content": to_text(content)}
    for key, stored_keys in {"name": ["name"], "tool_call_id": ["toolcallid", "tooluseid"]}.items():
        if value := fields.take(*stored_keys):
            message[key] = to_text(value)
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_to_tool_call(call, notes) for call in calls]
    return message


def _is_trained(message: Message, fields: Fields, notes: Notes) -> bool:
    """Whether a turn counts in the loss, by whichever key its format says so with."""
    if not fields:
        return True
    if "mask" in fields:
        raise InputError("has the key 'mask', whose meaning differs between trainers. Use weight: 0 or 1.")
    require(not fields.take("traindetail", "trainingdetail"), _PARTLY)
    weight = fields.take(*_TRAIN_KEYS)
    masked = fields.take("masked", "ignoreloss")
    if weight in (None, ""):
        return not as_flag(masked)
    flag = as_flag(weight)
    if flag is None:
        require(isinstance(weight, int | float) and weight > 0, f"has the weight {weight!r:.40}. Use 0 or 1.")
        notes.warn("turn(s) have a weight other than 0 or 1, and count as 1.")
    if flag is not False and message["role"] != "assistant":
        notes.warn(f"{message['role']} turn(s) are marked for training, but only the assistant's turns are scored.")
    return flag is not False


def _is_list_of_parts(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(part, dict) and part.get("type") == "text" for part in value)


def _split_parts(parts: list[Any], role: str, notes: Notes) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the tool calls in a list of content parts."""
    text, reasoning, calls = "", "", []
    for part in parts:
        fields = Fields(part if isinstance(part, dict) else {"text": part})
        kind = fields.take("type")
        if kind == "tool_use":
            calls.append(part)
            continue
        value = fields.take("text", "value", "content", *REASONING_KEYS)
        if kind == "tool_call":
            calls.append(parse_embedded(value))
        elif kind in REASONING_KEYS:
            reasoning += to_text(value)
        elif kind in _TEXT_PARTS and value is not None:
            text += to_text(value)
        else:
            raise InputError(f"has a part of the type {kind!r:.40}. Only text is trained on, not images or sound.")
        require(as_flag(fields.take(*_TRAIN_KEYS)) is not False or role != "assistant", _PARTLY)
        fields.report_unused(notes, "content part")
    return text, reasoning, calls


def _to_tool_call(call: Any, notes: Notes) -> dict[str, Any]:
    """Parse the arguments of a tool call. OpenAI stores them as a JSON string, and chat templates take an object."""
    fields = Fields(call if isinstance(call, Mapping) else {})
    if isinstance(fields.peek("function"), Mapping):
        fields.update(fields.take("function"))
    if not isinstance(name := fields.take("name"), str):
        raise InputError(f"has a tool call without a function name: {call!r:.60}.")
    arguments = parse_embedded(fields.take("arguments", "parameters", "params", "args", "input")) or {}
    identity = {"id": call_id} if (call_id := fields.take("id")) else {}
    fields.take("type")
    fields.report_unused(notes, "tool call")
    return {"type": "function", **identity, "function": {"name": name, "arguments": arguments}}


def _without_nulls(schema: Any) -> Any:
    """A null in a JSON schema, other than as a value to match, is padding from a table that the data was once in."""
    if not isinstance(schema, Mapping):
        return schema
    return {key: _without_nulls(v) for key, v in schema.items() if v is not None or key in ("default", "const")}
