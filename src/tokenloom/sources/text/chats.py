"""Files to conversations: OpenAI messages, ShareGPT, Alpaca, prompt and completion, and preference pairs."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenloom.core.errors import InputError, malformed, require
from tokenloom.sources.text.columns import USUAL_NAMES, fold
from tokenloom.sources.text.documents import READERS, format_suffix

Message = dict[str, Any]  # "role" and "content", and perhaps "tool_calls", "tool_call_id" or "name".

_DIALOGUES = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question")
_ANSWERS = ("output", "completion", "response", "answer")
_KEYS = frozenset({*_DIALOGUES, *_QUESTIONS, *_ANSWERS, "chosen", "rejected"})
_EXTRAS = frozenset({"input", "context", "system", "tools", "functions"})
_MESSAGE_EXTRAS = ("name", "tool_call_id", "reasoning_content")  # Qwen3's template spells the last.
_UNRELATED = re.compile(r"(readme|licen[cs]e|notes)(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: list[Any] | None = None
    last_only: bool = False  # Earlier turns of the assistant belong to the prompt.


def chat_kind(files: Sequence[Path], encoding: str | None) -> Literal["chat", "preference"] | None:
    """By the first record. A count of `messages`, or a `chosen` that is a flag, does not make text a chat."""
    with suppress(InputError):  # The real pass reports it.
        for _, record in _records(files, encoding):
            fields = {fold(key): value for key, value in record.items()} if isinstance(record, dict) else {}
            turns = {key for key in _KEYS & fields.keys() if _are_turns(_parsed(fields[key]))}
            asked = fields.keys() & {*_QUESTIONS}
            plain = fields.keys() & USUAL_NAMES and not (turns or asked)
            if {"chosen", "rejected"} <= fields.keys() and not plain:
                return "preference"
            talk = fields.keys() & {*_DIALOGUES} and not plain
            # A question and its answer may as well be two texts, so those take data.kind.
            return "chat" if talk or (asked - {"question"} and fields.keys() & {*_ANSWERS}) else None
    return None


def read_chats(files: Sequence[Path], encoding: str | None, pairs: bool) -> Iterator[tuple[str, list[Chat]]]:
    """Each record's place, and its conversation; with `pairs`, the chosen one and then the rejected one."""
    for place, record in _records(files, encoding):
        try:
            require(isinstance(record, dict), "expected an object with messages, or with a prompt and an answer.")
            fields = {fold(key): value for key, value in record.items() if value is not None}
            with malformed("the record"):
                chats = [_chat(fields, key) for key in (("chosen", "rejected") if pairs else (None,))]
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield place, chats


def as_messages(turns: Any) -> list[Message]:
    """Checked, and in the form that chat templates take."""
    turns = _parsed(turns)
    require(isinstance(turns, list | tuple) and turns, "the messages must be a list with at least one.")
    return [_message(turn, number) for number, turn in enumerate(turns)]


def _records(files: Sequence[Path], encoding: str | None) -> Iterator[tuple[str, Any]]:
    for path in [path for path in files if not _UNRELATED.fullmatch(path.name)] or files:
        reader = READERS.get(format_suffix(path))
        if reader is None:
            raise InputError(f"{path} is plain text, among chat records. Give only those, such as with a glob.")
        # Parquet reads no other columns than these.
        for number, record in reader(path, encoding, _KEYS | _EXTRAS if format_suffix(path) == ".parquet" else _KEYS):
            yield f"{path}, {'row' if format_suffix(path) == '.parquet' else 'line'} {number}", record


def _chat(fields: Mapping[str, Any], answer_key: str | None) -> Chat:
    def first(*keys: str) -> Any:
        values = [fields[key] for key in keys if key in fields]  # A table spells an absent value as a blank.
        return next((value for value in values if value != ""), values[0] if values else None)

    dialogue, question = first(*_DIALOGUES), first(*_QUESTIONS)
    dialogue = None if dialogue == "" else dialogue
    answer = first(answer_key) if answer_key else None if dialogue is not None else first(*_ANSWERS, "chosen")
    messages = [] if dialogue is None else as_messages(dialogue)
    if dialogue is None and question is not None:
        extra = "" if isinstance(question, list) else _text(first("input", "context"))
        messages = _turns("\n\n".join(filter(None, [_text(question), extra])) if extra.strip() else question, "user")
    if answer is not None:
        reply = _turns(answer, "assistant")
        messages = reply if len(reply) > 1 and reply[0]["role"] != "assistant" else messages + reply
    wanted = answer_key or " or ".join(_ANSWERS)
    require(answer is not None or (dialogue is not None and not answer_key), f"it has no {wanted}.")
    require(answer is None or len(messages) > 1, f"it has no {' or '.join(_QUESTIONS)}.")
    if (system := _text(first("system"))) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    legacy = [{"type": "function", "function": each} for each in _parsed(first("functions")) or ()]
    tools = _parsed(first("tools")) or legacy or None
    if tools or any("tool_calls" in message for message in messages):
        _text(json.dumps([tools, messages], ensure_ascii=False, default=str))  # Refuses lone surrogates.
    return Chat(messages, tools, last_only=answer is not None)


def _turns(value: Any, role: str) -> list[Message]:
    value = parsed if _are_turns(parsed := _parsed(value)) else value
    if isinstance(value, list | dict):
        return as_messages(value if isinstance(value, list) else [value])
    return [{"role": role, "content": _text(value)}]


def _are_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    keys = {fold(str(key)) for key in first} if isinstance(first, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def _message(turn: Any, number: int) -> Message:
    require(isinstance(turn, Mapping), f"message {number} is not an object with a role and a content.")
    turn = {fold(str(key)): value for key, value in turn.items() if value is not None}
    role = turn.get("role", turn.get("from"))
    require(
        fold(str(role)) in _ROLES, f"message {number} has the role {role!r:.40}, not system, user, assistant or tool."
    )
    calls = turn.get("toolcalls") or ([{"function": turn["functioncall"]}] if "functioncall" in turn else [])
    require(calls or "content" in turn or "value" in turn, f"message {number} has no content.")
    message: Message = {"role": _ROLES[fold(role)], "content": _text(turn.get("content", turn.get("value")))}
    message |= {key: _text(turn[fold(key)]) for key in _MESSAGE_EXTRAS if fold(key) in turn}
    try:
        functions = [call["function"] | {"arguments": _parsed(call["function"].get("arguments", {}))} for call in calls]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"message {number} has a tool call without a function.") from None
    tool_calls = [{"type": "function", **call, "function": each} for call, each in zip(calls, functions, strict=True)]
    return message | ({"tool_calls": tool_calls} if calls else {})


def _text(value: Any) -> str:
    """A string, a number, or OpenAI's list of parts."""
    if isinstance(value, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in value]
        require(all(isinstance(part, str) for part in parts), "a message holds more than text, such as an image.")
        value = "".join(parts)
    require(not isinstance(value, dict), f"expected text, found {value!r:.60}.")
    text = "" if value is None else str(value)
    require(not re.search("[\ud800-\udfff]", text), "its text has a lone surrogate, half of a character.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parsed(value: Any) -> Any:
    """Tables and some tools hold JSON as text, and pandas writes it as Python."""
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
        if isinstance(value, str) and value.startswith("[{'") and len(value) < 1_000_000:
            return ast.literal_eval(re.sub(r"\}\n \{", "}, {", value))  # numpy prints no commas.
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    return value
