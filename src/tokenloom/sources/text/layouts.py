"""The layouts of a chat record: which keys hold its conversation, its prompt, and its answer or pair of answers."""

import json
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.io.fields import (
    Fields,
    clean_text,
    is_message,
    is_null,
    normalize_name,
    parse_embedded,
    walk_fields,
)
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.text.columns import TEXT_COLUMNS, get_column
from tokenloom.sources.text.messages import REASONING_KEYS, Chat, Turn, to_text, to_tools, to_turns

# Keys are normalized, and of several that a record has, the earliest is used.
_CONVERSATION = ("messages", "conversations", "conversation")
_INSTRUCTION = ("instruction", "prompt")
_INPUT = ("input", "inputs", "context")
_PROMPT = (*_INSTRUCTION, "question", "query", "problem", "request", *_INPUT)
_COMPLETION = ("output", "completion", "response", "answer")
_ANSWER = (*_COMPLETION, "outputs", "solution", "target", "targets", "reply", "assistant", "gpt")
# These are a prompt only beside their own kind of answer. Elsewhere they tell who wrote a text, or where it is from.
_PAIRED_KEYS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("source", "target"))
_CHOSEN = ("chosen", "chosenmessages", "chosenresponse", "responsechosen", "preferredoutput")
_REJECTED = ("rejected", "rejectedmessages", "rejectedresponse", "responserejected", "nonpreferredoutput")
_ONLY_REJECTED = ("rejectedresponse", "rejectedmessages")  # In ms-swift, the usual answer is then the chosen one.
CHAT_KEYS = frozenset({*_CONVERSATION, *_PROMPT, *_ANSWER, *_CHOSEN, *_REJECTED, "user", "human"})

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # Anthropic's HH-RLHF keeps a chat as one such text.
_PROPERTIES = "function.parameters.properties."
_MEDIA = re.compile(r"<(?:image|video|audio)>")


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named, in place of the usual keys."""

    prompt: str | None = None
    answer: str | None = None
    rejected: str | None = None


def layout_of(record: Any) -> Literal["chat", "preference"] | None:
    """Tell from its keys whether a record is a chat, a preference pair, or neither.

    A record with a text column stays plain text if its `messages` is only a count, or its `chosen` only a flag.
    """
    fields = {normalize_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    keys = fields.keys()
    is_pair = (keys & _CHOSEN and keys & _REJECTED) or (keys & _ONLY_REJECTED and keys & {*_CONVERSATION, *_ANSWER})
    if keys & TEXT_COLUMNS:
        has_messages = any(_is_message_list(parse_embedded(fields[key])) for key in keys & CHAT_KEYS)
        is_instruction = keys & _INSTRUCTION and keys & _COMPLETION
        if not (has_messages or is_instruction or (is_pair and keys & _PROMPT)):
            return None
    if is_pair:
        return "preference"
    has_prompt = keys & _PROMPT or any(keys >= {*pair} for pair in _PAIRED_KEYS)
    return "chat" if keys & _CONVERSATION or (has_prompt and keys & _ANSWER) else None


def to_chats(record: dict[str, Any], fields: Fields, columns: Columns, pair: bool, notes: Notes) -> list[Chat]:
    """The chat of a record, or with `pair` its chosen and its rejected chat. What is used is taken from `fields`."""
    if isinstance(request := fields.peek("input"), dict) and "messages" in request:  # OpenAI's preference format.
        fields.update(fields.take("input"))
    named = _take_columns(record, fields, columns, notes)
    conversation = None if columns.prompt else fields.take(*_CONVERSATION)
    if conversation in (None, ""):
        prompt = _prompt_turns(named["prompt"] if columns.prompt else _take_prompt(fields), notes)
        is_answered = False
    else:
        prompt = to_turns(conversation, notes)
        is_answered = prompt[-1].message["role"] == "assistant" or not fields.has_any(_ANSWER + _CHOSEN)

    def take_answer(which: str, keys: tuple[str, ...]) -> list[Turn]:
        column = getattr(columns, which)
        if (answer := named[which] if column else fields.take(*keys)) is None:
            raise InputError(
                f"it has no {column or keys[0]}, or that is null. If its columns have other names, give them as "
                f"--data.prompt-column and --data.answer-column, or as --data.column. They are: {list(record)[:30]}."
            )
        return _answer_turns(answer, prompt, notes)

    if pair:
        if is_answered and not columns.answer and not fields.has_any(_CHOSEN):
            prompt, chosen = prompt[:-1], prompt[-1:]
        else:
            chosen = take_answer("answer", _CHOSEN + _ANSWER if fields.has_any(_ONLY_REJECTED) else _CHOSEN)
        sides = _answered(prompt, [chosen, take_answer("rejected", _REJECTED)], notes)
        _check_pair(sides[0], sides[1], notes)
    elif is_answered and not columns.answer:
        sides = [prompt]
    else:
        sides = _answered(prompt, [take_answer("answer", _ANSWER + _CHOSEN)], notes)
        last = sides[0][-1].message
        if "reasoning_content" not in last and (reasoning := to_text(fields.take(*REASONING_KEYS))):
            last["reasoning_content"] = reasoning

    system = to_text(fields.take("system", "systemprompt"))
    history = _history_turns(fields.take("history"), notes)
    tools = to_tools(fields.take("tools")) or to_tools(fields.take("functions"), "functions")
    openings = (_with_opening(side, system, _as_context(history) if pair else history, notes) for side in sides)
    return [_to_chat(turns, tools, notes) for turns in openings]


def _take_columns(record: dict[str, Any], fields: Fields, columns: Columns, notes: Notes) -> dict[str, Any]:
    """The value of each column that the user has named. The other fields of an object that holds one are unused."""
    named = {which: column for which, column in vars(columns).items() if column}
    values = {}
    for which, column in named.items():
        try:
            values[which] = None if is_null(value := get_column(record, column)) else value
        except KeyError:
            names = [name for name, _ in walk_fields(record)][:30]
            raise InputError(f"there is no column {column!r}. {suggest(column, names)}") from None
    used = {normalize_name(column) for column in named.values()}
    for column in named.values():
        if fields.take(normalize_name(column)) is not None:
            continue
        parent = column.partition(".")[0]
        nested = fields.take(normalize_name(parent))
        for name, value in walk_fields(nested if isinstance(nested, dict) else {}, f"{parent}."):
            if normalize_name(name) not in used and not isinstance(value, dict):
                notes.unused_key(name)
    return values


def _take_prompt(fields: Fields) -> Any:
    """Alpaca's `input` follows its `instruction`."""
    prompt = fields.take(*_PROMPT)
    if prompt is None:
        return fields.take(*(key for key, answer in _PAIRED_KEYS if answer in fields))
    if not isinstance(prompt, list | dict) and not _is_message_list(parse_embedded(prompt)):
        extra = to_text(fields.take(*_INPUT))
        return "\n\n".join(filter(None, [to_text(prompt), extra])) if extra.strip() else prompt
    return prompt


def _check_pair(chosen: list[Turn], rejected: list[Turn], notes: Notes) -> None:
    differing = [(a, b) for a, b in zip(chosen, rejected, strict=False) if a.message != b.message]
    if not differing and len(chosen) == len(rejected):
        notes.warn("pair(s) have the same answer on both sides, and teach nothing.")
    elif differing and any(turn.message["role"] != "assistant" for turn in differing[0]):
        notes.warn("pair(s) compare answers to different prompts.")


def _prompt_turns(value: Any, notes: Notes) -> list[Turn]:
    if isinstance(value, str) and value.rstrip().endswith("\n\nAssistant:") and (turns := _transcript(value)):
        return turns[:-1]
    return [] if value in (None, []) else _to_turns(value, "user", notes)


def _answer_turns(value: Any, prompt: list[Turn], notes: Notes) -> list[Turn]:
    """A text that spells a whole conversation is one only if that holds the prompt. Otherwise it is the answer."""
    turns = (isinstance(value, str) and _transcript(value)) or _to_turns(value, "assistant", notes)
    if isinstance(value, str) and _is_whole(turns) and not _holds(turns, prompt):
        return [Turn({"role": "assistant", "content": to_text(value)})]
    return turns


def _is_whole(answer: list[Turn]) -> bool:
    return len(answer) > 1 and answer[0].message["role"] in ("system", "user")


def _holds(conversation: list[Turn], prompt: list[Turn]) -> bool:
    contents = [turn.message["content"].strip() for turn in conversation]
    return all(turn.message["content"].strip() in contents for turn in prompt)


def _transcript(text: str) -> list[Turn]:
    """The turns of a text of "Human:" and "Assistant:" paragraphs, or none if it is another text."""
    if not _SPEAKER.match(text):
        return []
    _, *pieces = _SPEAKER.split(clean_text(text))
    roles = ["user" if speaker == "Human" else "assistant" for speaker in pieces[::2]]
    turns = [Turn({"role": role, "content": said}) for role, said in zip(roles, pieces[1::2], strict=True)]
    return turns if (roles[0], roles[-1]) == ("user", "assistant") else []


def _to_turns(value: Any, role: str, notes: Notes) -> list[Turn]:
    """Convert a prompt or an answer, which is a list of messages, one message, or a text that `role` says."""
    if _is_message_list(parsed := parse_embedded(value)):
        return to_turns(parsed, notes)
    if isinstance(value, dict):
        require("0" not in value, "it holds whole columns, as pandas' to_json writes them. Use orient='records'.")
        return to_turns([value], notes)
    if isinstance(value, list):
        return to_turns(value, notes)
    return [Turn({"role": role, "content": to_text(value)})]


def _history_turns(value: Any, notes: Notes) -> list[Turn]:
    """The earlier exchanges of an Alpaca record: pairs of a prompt and an answer, or messages."""
    history = parse_embedded(value)
    if not history:
        return []
    if _is_message_list(history):
        return to_turns(history, notes)
    is_pairs = isinstance(history, list) and all(isinstance(each, list | tuple) and len(each) == 2 for each in history)
    require(is_pairs, f"its history must be a list of [prompt, answer] pairs, not {history!r:.60}.")
    return [
        Turn({"role": role, "content": to_text(text)})
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _answered(prompt: list[Turn], answers: list[list[Turn]], notes: Notes) -> list[list[Turn]]:
    """Each answer after the prompt. The assistant's turns in the prompt are context, and are not scored."""
    if not any(map(_is_whole, answers)):
        require(prompt, "it has no prompt. Name its column with --data.prompt-column.")
        return [_as_context(prompt) + answer for answer in answers]
    # Each answer is a whole conversation. Its prompt is what the sides share, or all but the last turn.
    sides = [answer if _is_whole(answer) else prompt + answer for answer in answers]
    if not _holds(sides[0], prompt):
        notes.warn("record(s) have a prompt that is not used, as their answers are whole conversations without it.")
    columns = zip(*(side[:-1] for side in sides), strict=False)
    shared = len(list(takewhile(lambda turns: turns[0].message == turns[-1].message, columns)))
    return [_as_context(side[:shared]) + side[shared:] for side in sides]


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [Turn(turn.message, False) for turn in turns]


def _with_opening(turns: list[Turn], system: str, history: list[Turn], notes: Notes) -> list[Turn]:
    """Put the record's system prompt first, and then its history."""
    if turns[0].message["role"] != "system":
        opening = [Turn({"role": "system", "content": system})] if system else []
        return opening + history + turns
    if system not in ("", turns[0].message["content"]):
        notes.warn("conversation(s) begin with a system turn of their own, so their record's `system` is not used.")
    return turns[:1] + history + turns[1:]


def _to_chat(turns: list[Turn], tools: list[Any] | None, notes: Notes) -> Chat:
    messages = [turn.message for turn in turns]
    if tools or any("tool_calls" in message for message in messages):
        # This refuses lone surrogates in tool definitions and arguments too.
        clean_text(json.dumps([tools, messages], ensure_ascii=False, skipkeys=True, default=str))
    if tools:
        _drop_padded_arguments(messages, tools)
    if any(_MEDIA.search(message["content"]) for message in messages):
        notes.warn("conversation(s) have a placeholder such as <image>. It is trained on as text, without its media.")
    for message in messages:
        if not (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}):
            notes.warn(f"{message['role']} turn(s) are blank, and are kept that way.")
    context_only = [n for n, (message, trained) in enumerate(turns) if message["role"] == "assistant" and not trained]
    return Chat(messages, tools, context_only)


def _drop_padded_arguments(messages: list[dict[str, Any]], tools: list[Any]) -> None:
    """A null argument that its tool does not declare is padding, from a table that the data was exported from."""
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if isinstance(arguments := function["arguments"], dict) and None in arguments.values():
            own = [tool for tool in tools if dict(walk_fields(tool)).get("function.name") == function["name"]]
            declared = {name.removeprefix(_PROPERTIES) for tool in own for name, _ in walk_fields(tool)}
            function["arguments"] = {k: v for k, v in arguments.items() if v is not None or k in declared or not own}


def _is_message_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and is_message({normalize_name(str(key)): None for key in first})
