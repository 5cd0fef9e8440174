"""Every public name, attribute, argument, setting, flag, route, JSON key, exit code and message, a line each.

After adding one, record it: python tests/surface.py
"""

import ast
import dataclasses
import enum
import inspect
import typing
from pathlib import Path

import tyro
from helpers import random_model
from surface_in_use import surface_in_use

import tokenloom
import tokenloom.actions
from tokenloom.cli.main import COMMANDS, import_command
from tokenloom.inference.policy.rollout import Rollout
from tokenloom.inference.text.generator import Options, TextGenerator
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.guard import HEALTH
from tokenloom.serve.text.routes import text_routes
from tokenloom.tasks.base import Evaluation
from tokenloom.text.fit import byte_tokenizer

RECORD = Path(__file__).with_suffix(".txt")


def arguments(name, function):
    """A positional one is held to its place. Defaults are held too, but for those that are settings of their own."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            kind = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
            plain = isinstance(each.default, str | int | float | tuple | None)
            yield f"{name}({each.name}: {kind}{f' = {each.default!r}' * plain})"


def instance_attributes(cls):
    """Those that a method of the class, or of a base class of ours, assigns to `self`."""
    for base in cls.__mro__:
        if base.__module__.startswith("tokenloom"):
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_assigned and ast.unparse(node.value) == "self":
                    yield node.attr


def members(name, value):
    if not inspect.isclass(value):
        yield from arguments(name, value)
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in value)
    else:
        built_by_users = name.rpartition(".")[2] in CONSTRUCTED
        yield from arguments(name, value) if built_by_users else [name]
        for key in dict.fromkeys([*vars(value), *vars(value).get("__annotations__", ()), *instance_attributes(value)]):
            if not key.startswith("_"):
                member = getattr(value, key, None)
                yield from (
                    arguments(f"{name}.{key}", member)
                    if inspect.isroutine(member) and callable(member)
                    else [f"{name}.{key}"]
                )


CONSTRUCTED = {
    "ActionSpace",
    "Batch",
    "BucketBatchSampler",
    "Component",
    "Conversation",
    "Episode",
    "Example",
    "TextModel",
}


def settings(cls, prefix=""):
    for name, hint in typing.get_type_hints(cls).items():
        sections = [each for each in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(each)]
        yield from settings(sections[0], f"{prefix}{name}.") if sections else [f"setting {prefix}{name}"]


def flags(cls, prefix="--"):
    """The flags that tyro makes of a dataclass's fields, with their aliases."""
    for name, hint in typing.get_type_hints(cls, include_extras=True).items():
        flag = prefix + name.replace("_", "-")
        inner, *annotations = typing.get_args(hint) if typing.get_origin(hint) is typing.Annotated else [hint]
        if dataclasses.is_dataclass(inner):
            renamed = [prefix + each.name for each in annotations if getattr(each, "name", None)]
            yield from flags(inner, f"{renamed[0] if renamed else flag}.")
        elif tyro.conf.Positional not in annotations:
            yield flag
            for annotation in annotations:
                yield from getattr(annotation, "aliases", None) or ()


def command_flags():
    """The flags of each command, and of each subcommand such as `codec fit`."""
    found = {}
    for name in COMMANDS:
        arguments_type = import_command(name).Arguments
        if dataclasses.is_dataclass(arguments_type):
            found[name] = ["--help", *flags(arguments_type)]
            continue
        for cls, subcommand in map(typing.get_args, typing.get_args(arguments_type)):
            found[f"{name} {subcommand.name}"] = ["--help", *flags(cls)]
    return found


def surface():
    for package in (tokenloom, tokenloom.actions):
        for name in package.__all__:
            yield from members(f"{package.__name__}.{name}", getattr(package, name))
    for returned in (Evaluation, Rollout, Options):
        yield from (f"{returned.__name__}.{name}" for name in returned.__annotations__)
    yield from settings(tokenloom.TrainConfig)
    yield from (f"tokenloom {command} {flag}" for command, names in command_flags().items() for flag in names)
    routes = text_routes(TextGenerator(random_model("gpt"), byte_tokenizer(), 16), "", None, ServeConfig()).routes
    yield from (f"{method} {route.path}" for route in routes for method in route.methods)
    yield from (f"GET {path}" for path in HEALTH)
    yield from surface_in_use()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
