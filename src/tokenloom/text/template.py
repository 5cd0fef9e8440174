"""Rendering a Jinja chat template as transformers does, in a sandbox that also limits time and memory."""

import datetime
import json
import re
import secrets
from collections.abc import Sequence, Sized
from typing import Any, NoReturn

import jinja2.sandbox
from jinja2 import nodes, visitor

from tokenloom.core.errors import InputError, require
from tokenloom.sources.text.chats import Message

PLAIN_TEMPLATE = (
    "{% if tools %}Tools:\n{{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
TRAINING_DATE = datetime.date(2025, 1, 1)  # Some templates insert the date, which must not change a run.

MARK = secrets.token_hex(8)  # A marker that no user's text contains.
GENERATION_START, GENERATION_END = f"{MARK}(", f"){MARK}"  # These enclose the text of a {% generation %} block.
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
MAX_WORK = 256_000_000  # Characters that a template may handle for one conversation.
_STEP = 32  # The cost of a loop iteration in characters, and the least cost of any other operation.
_TOO_MUCH = f"it takes over {MAX_WORK:,} characters, or their worth in steps"


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from Python's objects, but not from time and memory."""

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
    return f"{{%{before} if true %}}{GENERATION_END if closing else GENERATION_START}{{% endif {after}%}}"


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

    def render(self, messages: Sequence[Message], tools: Any, add_generation_prompt: bool = False) -> str:
        require(
            self._knows_tools or not any(message.get("tool_calls") for message in messages),
            "it has tool calls, and this model's chat template cannot spell them. Use a model that knows tools.",
        )
        try:
            given = {
                "messages": messages,
                "tools": tools,
                "documents": None,
                "add_generation_prompt": add_generation_prompt,
            }
            return self._template.render(given | {" spent": [0]})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"the model's chat template refuses it: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
