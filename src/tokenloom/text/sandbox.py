"""Running a Jinja template as transformers does, in a sandbox that also limits time and memory."""

import json
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

import jinja2.sandbox
from jinja2 import nodes, visitor

from tokenloom.core.errors import InputError, require

_MAX_WORK = 256_000_000  # Characters that a template may handle for one conversation.
_STEP = 32  # The cost of a loop iteration in characters, and the least cost of any other operation.
_TOO_MUCH = f"it takes over {_MAX_WORK:,} characters, or their worth in steps"


def compile_template(source: str, helpers: Mapping[str, Any]) -> Callable[[dict[str, Any]], str]:
    """Return the function from a template's variables to its text."""
    require(len(source) <= 1_000_000, "The model's chat template is longer than 1,000,000 characters.")
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["_spend"] = _spend
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    del sandbox.globals["lipsum"]
    try:
        tree = _Metered().visit(sandbox.parse(source))
        template = sandbox.from_string(tree.set_environment(sandbox), {"raise_exception": _refuse, **helpers})
    except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
        raise InputError(f"The model's chat template is not valid: {error}.") from None

    def render(variables: dict[str, Any]) -> str:
        try:
            return template.render(variables | {" spent": [0]})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"the model's chat template refuses it: {error}") from None

    return render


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
    require(spent[0] <= _MAX_WORK, _TOO_MUCH)
    return value


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
