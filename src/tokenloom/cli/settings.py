"""Turn the settings dataclasses into flags: each field becomes a flag, and its docstring becomes the help."""

import ast
import dataclasses
import inspect
import itertools
import sys
import typing
from collections.abc import Container
from typing import Annotated, Any

import tyro

from tokenloom.core.settings import normalize_key


def settings_as_flags(cls: Any, only: Container[str] | None = None) -> Any:
    """Return a copy of the dataclass `cls` whose fields default to None, which tells an absent flag from a given one.

    Only the given flags may override a settings file, even when a flag repeats a default. `only` picks fields.
    """
    fields, docs = [], field_docs(cls)
    for field in dataclasses.fields(cls):
        if only is not None and field.name not in only:
            continue
        hint: Any = field.type
        if tuple[str, ...] in typing.get_args(hint):  # On a command line, one value is a list of one.
            hint = tuple[str, ...]
        if dataclasses.is_dataclass(hint):
            section = settings_as_flags(hint)
            heading = tyro.conf.arg(help=" ".join(str(hint.__doc__).split()))
            fields.append((field.name, Annotated[section, heading], section()))
        elif not any(map(dataclasses.is_dataclass, typing.get_args(hint))):  # Tables such as data.mix have no flag.
            option = tyro.conf.arg(help=docs[field.name], help_behavior_hint=_default_hint(field.default))
            fields.append((field.name, Annotated[hint | None, option, tyro.conf.FlagConversionOff], None))
    return dataclasses.make_dataclass(cls.__name__, fields, frozen=True)


def _default_hint(default: Any) -> str:
    """Show a default as it would be typed. The docstring of an automatic setting explains its default itself."""
    if default in (None, ()):
        return ""
    words = " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
    return f"(default: {words.lower()})"


def field_docs(cls: type) -> dict[str, str]:
    """Return the docstring under each field of a dataclass, on one line. Python keeps these only in the source."""
    # Asking `inspect` for the source of the class itself is several times slower, and help would wait for it.
    module = ast.parse(inspect.getsource(sys.modules[cls.__module__]))
    definition = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(doc.value).split())
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


def is_boolean_flag(cls: Any, word: str) -> bool:
    """Whether `word` is the flag of a boolean setting of the dataclass `cls`, such as --train.compile."""
    hint = cls
    for name in normalize_key(word.removeprefix("--")).split("."):
        hint = getattr(hint, "__annotations__", {}).get(name)
    return word.startswith("--") and hint in (bool, bool | None)
