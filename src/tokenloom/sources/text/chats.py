"""Read chats for SFT and DPO: OpenAI messages, ShareGPT, Alpaca, prompt and completion, and preference pairs."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import clean_text, is_message, normalize_name
from tokenloom.sources.io.jsonfiles import TOO_DEEP
from tokenloom.sources.io.readers import RECORD_READERS, format_suffix, record_location
from tokenloom.sources.text.columns import TEXT_COLUMNS

# A message has "role" and "content", and may have "tool_calls" and the keys in _OPTIONAL_MESSAGE_KEYS.
Message = dict[str, Any]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("instruction", "prompt", "question")
_ANSWER_KEYS = ("output", "completion", "response", "answer")
_CHAT_KEYS = frozenset({*_CONVERSATION_KEYS, *_PROMPT_KEYS, *_ANSWER_KEYS, "chosen", "rejected"})
_OPTIONAL_RECORD_KEYS = frozenset({"input", "context", "system", "tools", "functions"})
_OPTIONAL_MESSAGE_KEYS = ("name", "tool_call_id", "reasoning_content")
_METADATA_FILE = re.compile(r"(readme|licen[cs]e|notes)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


@dataclass(frozen=True)
class Chat:
    """One conversation, with the definitions of the tools that the assistant may call."""

    messages: Sequence[Message]
    tools: list[Any] | None = None
    last_only: bool = False  # If true, the loss mask covers only the last answer. Earlier ones are part of the prompt.


def chat_kind(files: Sequence[Path], encoding: str | None) -> Literal["chat", "preference"] | None:
    """Tell from the first record whether the files hold chats, preference pairs, or neither.

    A record with a text column stays plain text if its `messages` is only a count, or its `chosen` only a flag.
    """
    try:
        _, record = next(_read_records(files, encoding), ("", None))
    except InputError:  # Reading the data reports the error.
        return None
    fields = {normalize_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    prompt_keys = fields.keys() & _PROMPT_KEYS
    has_messages = any(_is_message_list(_parse_embedded(fields[key])) for key in fields.keys() & _CHAT_KEYS)
    if fields.keys() & TEXT_COLUMNS and not (has_messages or prompt_keys):
        return None
    if {"chosen", "rejected"} <= fields.keys():
        return "preference"
    # Columns named question and answer may as well be two texts, so they are a chat only if data.kind says so.
    is_instruction = prompt_keys - {"question"} and fields.keys() & _ANSWER_KEYS
    return "chat" if is_instruction or fields.keys() & _CONVERSATION_KEYS else None


def read_chats(files: Sequence[Path], encoding: str | None, pairs: bool) -> Iterator[tuple[str, list[Chat]]]:
    """Yield each record's location and its chat. With `pairs`, a record has two chats: chosen, then rejected."""
    for location, record in _read_records(files, encoding):
        try:
            require(isinstance(record, dict), "expected an object with messages, or with a prompt and an answer.")
            fields = {normalize_name(key): value for key, value in record.items() if value is not None}
            chats = [_to_chat(fields, "chosen"), _to_chat(fields, "rejected")] if pairs else [_to_chat(fields, None)]
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        except RecursionError:  # A record that was just shallow enough to parse can be too deep to serialize.
            raise InputError(f"{location}: {TOO_DEEP}") from None
        yield location, chats


def as_messages(turns: Any) -> list[Message]:
    """Validate a list of messages, and convert it to the OpenAI format that chat templates take."""
    turns = _parse_embedded(turns)
    require(isinstance(turns, list | tuple) and turns, "the messages must be a list with at least one.")
    return [_to_message(turn, number) for number, turn in enumerate(turns)]


def _read_records(files: Sequence[Path], encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield each record after its location. A README or `dataset_info.json` beside the data is left out."""
    data_files = [path for path in files if not _METADATA_FILE.fullmatch(path.name)]
    for path in data_files or files:
        suffix = format_suffix(path)
        if suffix not in RECORD_READERS:
            raise InputError(f"{path} is plain text, among chat records. Give only those, such as with a glob.")
        # The Parquet reader loads only the columns that it is given.
        names = _CHAT_KEYS | _OPTIONAL_RECORD_KEYS if suffix == ".parquet" else _CHAT_KEYS
        for number, record in RECORD_READERS[suffix](path, encoding, names):
            yield record_location(path, number), record


def _to_chat(fields: Mapping[str, Any], answer_key: str | None) -> Chat:
    """Build a chat from a record. `answer_key` selects one side of a preference pair."""
    conversation = _first_value(fields, *_CONVERSATION_KEYS)
    has_conversation = conversation not in (None, "")
    messages = as_messages(conversation) if has_conversation else _prompt_messages(fields)
    if has_conversation and not answer_key:
        answer = None  # The conversation holds its own answers.
    else:
        answer_keys = [answer_key] if answer_key else [*_ANSWER_KEYS, "chosen"]
        answer = _first_value(fields, *answer_keys)
        require(answer is not None, f"it has no {answer_key or ' or '.join(_ANSWER_KEYS)}.")
        reply = _to_messages(answer, "assistant")
        repeats_prompt = len(reply) > 1 and reply[0]["role"] != "assistant"
        messages = reply if repeats_prompt else messages + reply
        require(len(messages) > 1, f"it has no {' or '.join(_PROMPT_KEYS)}.")
    if (system := _to_text(fields.get("system"))) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    tools = _parse_embedded(fields.get("tools")) or _legacy_tools(fields)
    if tools or any("tool_calls" in message for message in messages):
        # This refuses lone surrogates in tool definitions and arguments too.
        clean_text(json.dumps([tools, messages], ensure_ascii=False, skipkeys=True, default=str))
    return Chat(messages, tools, last_only=answer is not None)


def _first_value(fields: Mapping[str, Any], *keys: str) -> Any:
    """Return the value of the first key that is present. Blanks come last: a table writes them for absent values."""
    values = [fields[key] for key in keys if key in fields]
    return next((value for value in values if value != ""), "" if values else None)


def _prompt_messages(fields: Mapping[str, Any]) -> list[Message]:
    """Return the prompt of a record that has no conversation. Alpaca's `input` follows its `instruction`."""
    prompt = _first_value(fields, *_PROMPT_KEYS)
    if prompt is None:
        return []
    if not isinstance(prompt, list) and (extra := _to_text(_first_value(fields, "input", "context"))).strip():
        prompt = "\n\n".join(filter(None, [_to_text(prompt), extra]))
    return _to_messages(prompt, "user")


def _legacy_tools(fields: Mapping[str, Any]) -> list[Any] | None:
    """Convert OpenAI's older `functions` field to tool definitions."""
    functions = _parse_embedded(fields.get("functions")) or []
    require(isinstance(functions, list | tuple), f"its functions must be a list, not {functions!r:.60}.")
    return [{"type": "function", "function": function} for function in functions] or None


def _to_messages(value: Any, role: str) -> list[Message]:
    """Convert a prompt or an answer, which is a list of messages, one message, or a text that `role` says."""
    if _is_message_list(parsed := _parse_embedded(value)):
        return as_messages(parsed)
    if isinstance(value, list | dict):
        return as_messages(value if isinstance(value, list) else [value])
    return [{"role": role, "content": _to_text(value)}]


def _is_message_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and is_message({normalize_name(str(key)): None for key in first})


def _to_message(turn: Any, number: int) -> Message:
    """Convert one message in the OpenAI or the ShareGPT format."""
    require(isinstance(turn, Mapping), f"message {number} is not an object with a role and a content.")
    turn = {normalize_name(str(key)): value for key, value in turn.items() if value is not None}
    stored_role = turn.get("role", turn.get("from"))
    role = _ROLES.get(normalize_name(str(stored_role)))
    require(role, f"message {number} has the role {stored_role!r:.40}, not system, user, assistant or tool.")
    calls = turn.get("toolcalls") or ([{"function": turn["functioncall"]}] if "functioncall" in turn else [])
    require(calls or "content" in turn or "value" in turn, f"message {number} has no content.")
    message: Message = {"role": role, "content": _to_text(turn.get("content", turn.get("value")))}
    for key in _OPTIONAL_MESSAGE_KEYS:
        if normalize_name(key) in turn:
            message[key] = _to_text(turn[normalize_name(key)])
    if calls:
        require(isinstance(calls, list | tuple), f"message {number} has tool calls that are not a list.")
        message["tool_calls"] = [_to_tool_call(call, number) for call in calls]
    return message


def _to_tool_call(call: Any, number: int) -> dict[str, Any]:
    """Parse the arguments of a tool call. OpenAI stores them as a JSON string, and chat templates take an object."""
    function: Any = call.get("function") if isinstance(call, Mapping) else None
    require(isinstance(function, Mapping), f"message {number} has a tool call without a function.")
    arguments = _parse_embedded(function.get("arguments", {}))
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _to_text(value: Any) -> str:
    """Convert a string, a number, or OpenAI's list of content parts to text with `\\n` line ends."""
    if isinstance(value, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in value]
        require(all(isinstance(part, str) for part in parts), "a message holds more than text, such as an image.")
        value = "".join(parts)
    require(not isinstance(value, dict), f"expected text, found {value!r:.60}.")
    return "" if value is None else clean_text(str(value))


def _parse_embedded(value: Any) -> Any:
    """Parse a string that holds JSON, or the Python literal that pandas writes to a CSV cell. Keep anything else."""
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
        if isinstance(value, str) and value.startswith("[{'") and len(value) < 1_000_000:
            return ast.literal_eval(re.sub(r"\}\n \{", "}, {", value))  # NumPy prints arrays without commas.
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            return json.loads(value)
    return value
