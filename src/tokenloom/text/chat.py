"""Conversations to ids, through a model's own template, and which of those ids the assistant wrote."""

import contextlib
import datetime
import json
import os
import re
import secrets
from collections.abc import Sequence, Sized
from functools import cached_property
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers
from jinja2 import nodes, visitor
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.sources.text.chats import Chat, Message
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer

PLAIN_TEMPLATE = (
    "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
TRAINING_DATE = datetime.date(2025, 1, 1)  # For templates that tell the date. A run must not depend on today's.

_MARK = secrets.token_hex(8)  # No text spells it.
_OPEN, _CLOSE = f"{_MARK}(", f"){_MARK}"
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_LONGEST_OPENING = 32  # Characters that a template may put in the assistant's mouth only when prompting it.
MAX_WORK = 256_000_000  # Characters that a template may handle for one conversation.
_STEP = 32  # What a turn of a loop counts as, and any other step at least.
_TOO_MUCH = f"it takes over {MAX_WORK:,} characters, or their worth in steps"


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's keeps a template from Python's objects, but not from time and memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            require(left.bit_length() * (right if operator == "**" else 1) + right.bit_length() < 4096, _TOO_MUCH)
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int):
                _spend(context, items, 8 * max(0, times))
        return super().call_binop(context, operator, left, right)


class _Metered(visitor.NodeTransformer):
    """Passes all that a template joins, sets, writes or loops over through `_spend`."""

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        def spend(value: Any, weight: int = 1) -> Any:
            return nodes.Filter(value, "_spend", [nodes.Const(weight)], [], None, None, lineno=node.lineno)

        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = spend(node.iter, _STEP)
        elif isinstance(node, nodes.Assign):
            node.node = spend(node.node)
        elif isinstance(node, nodes.Output):
            node.nodes = list(map(spend, node.nodes))
        return spend(node) if isinstance(node, nodes.Concat | nodes.Add) else node


@jinja2.pass_context
def _spend(context: Any, value: Any, weight: int) -> Any:
    spent = context.parent[" spent"]  # No template can spell this name.
    spent[0] += _STEP + abs(weight) * (len(value) if hasattr(value, "__len__") else 0)
    require(spent[0] <= MAX_WORK, _TOO_MUCH)
    return value


def _as_mark(tag: re.Match[str]) -> str:
    """A {% generation %} tag as a block that writes a mark, and strips the space around it as the tag would."""
    before, closing, after = tag.groups()
    return f"{{%{before} if true %}}{_CLOSE if closing else _OPEN}{{% endif {after}%}}"


class Template:
    """A chat template, in Jinja's sandbox and with the helpers that transformers gives it."""

    def __init__(self, source: str, eos: str, bos: str = "", date: datetime.date = TRAINING_DATE) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["_spend"] = _spend
        del sandbox.globals["lipsum"]
        require(len(source) <= 1_000_000, "The model's chat template is longer than 1,000,000 characters.")
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": _refuse, "strftime_now": date.strftime, "eos_token": eos, "bos_token": bos}
        self._knows_tools = "tool_calls" in source
        try:
            tree = _Metered().visit(sandbox.parse(_GENERATION.sub(_as_mark, source)))
            self._template = sandbox.from_string(tree.set_environment(sandbox), helpers)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise InputError(f"The model's chat template is not valid: {error}.") from None

    def render(self, messages: Sequence[Message], tools: Any, prompting: bool = False) -> str:
        require(
            self._knows_tools or not any(message.get("tool_calls") for message in messages),
            "it has tool calls, and this model's chat template cannot spell them. Use a model that knows tools.",
        )
        try:
            given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompting}
            return self._template.render(given | {" spent": [0]})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"the model's chat template refuses it: {error}") from None


class ChatFormat:
    """Text in a message that spells a special token stays text."""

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
        """The ids after which the assistant's next turn comes."""
        text = self._template.render(self._hide(chat.messages), self._hide(chat.tools), prompting=True)
        return self._encode(text.replace(_OPEN, "").replace(_CLOSE, ""))[0]

    def example(self, chat: Chat) -> tuple[list[int], NDArray[np.bool_]]:
        """The ids of a whole conversation, and whether each is the assistant's: its text, or its end of turn."""
        messages, tools = self._hide(chat.messages), self._hide(chat.tools)
        text = self._template.render(messages, tools)
        if _OPEN in text:  # The template says itself what is generated.
            pieces = re.split(f"{re.escape(_OPEN)}|{re.escape(_CLOSE)}", text)
            text, spans = "".join(pieces), np.cumsum([len(piece) for piece in pieces])[:-1].reshape(-1, 2).tolist()
        else:
            turns = (i for i, message in enumerate(messages) if i and message["role"] == "assistant")
            spans = [self._span(text, messages[: i + 1], tools) for i in turns]
        ids, places = self._encode(text)
        scored = np.zeros(len(ids), bool)
        for start, stop in spans[-1:] if chat.last_only else spans:
            scored |= (places[:, 1] > start) & (places[:, 0] < stop)
        return ids, scored

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that closes a reply. A base model, such as Qwen's, does not list it among its ends."""
        with contextlib.suppress(InputError):
            ids, scored = self.example(Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]))
            for token in reversed(np.array(ids)[scored].tolist()):
                text = self._tokenizer.decode([token])
                if text.strip():
                    return token if text in self._specials() and token != self._tokenizer.unknown_id else None
        return None

    def _span(self, text: str, messages: Sequence[Message], tools: Any) -> tuple[int, int]:
        """Where the last of these messages lies in the text of the whole conversation."""
        header = self._template.render(messages[:-1], tools, prompting=True)
        until = self._template.render(messages, tools)
        start = common_length(header, text)
        require(len(header) - start <= _LONGEST_OPENING, "the model's chat template rewrites earlier turns.")
        # The turn ends with the first of the special tokens that close the text so far.
        ending = re.search(rf"({self._special.pattern})(?:\s|{self._special.pattern})*$", until[start:])
        if ending and ending[1] in text[start:]:
            return start, text.index(ending[1], start) + len(ending[1])
        return start, common_length(until, text)

    def _encode(self, text: str) -> tuple[list[int], NDArray[np.int64]]:
        """Ids, and the characters that each spans."""
        if _MARK not in text:
            whole = self._parser.encode(text, add_special_tokens=False)
            return whole.ids, np.array(whole.offsets, np.int64).reshape(-1, 2)
        ids: list[int] = []
        places, start = [], 0
        for number, piece in enumerate(re.split(f"({self._special.pattern})", text)):
            encoder = self._parser if number % 2 else self._tokenizer.backend  # Odd pieces are the template's tokens.
            own = encoder.encode(piece.replace(_MARK, ""), add_special_tokens=False)
            unmarked = np.ones(len(piece) + 1, bool)
            for mark in re.finditer(_MARK, piece):
                unmarked[mark.start() : mark.end()] = False
            places.append(start + np.flatnonzero(unmarked)[np.array(own.offsets, np.int64).reshape(-1, 2)])
            ids, start = ids + own.ids, start + len(piece)
        return ids, np.concatenate(places)

    def _hide(self, value: Any) -> Any:
        """The same, with a mark inside whatever spells a special token."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + _MARK + match[0][1:], value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        return [self._hide(each) for each in value] if isinstance(value, list | tuple) else value

    def _specials(self) -> list[str]:
        return [token.content for token in self._parser.get_added_tokens_decoder().values() if token.special]


def common_length(first: Any, second: Any) -> int:
    """Of the start that two strings, or two lists, share."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (These are no paths.)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
