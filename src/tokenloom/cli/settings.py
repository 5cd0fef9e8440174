"""The settings of a run as flags: one for each field of its dataclasses, with that field's docstring."""

import ast
import dataclasses
import inspect
import itertools
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from tokenloom.cli.parsing import parse
from tokenloom.config.train import TrainConfig
from tokenloom.core.settings import to_dict

_BOOLEANS = {"true": True, "false": False}
_FILE = tyro.conf.arg(metavar="[CONFIG.toml]", help="A settings file. Flags override it.", help_behavior_hint="")
_DRY_RUN = tyro.conf.arg(help="Show the settings, sizes, memory and time, and write nothing.", help_behavior_hint="")


def read_arguments(arguments: Sequence[str]) -> tuple[TrainConfig, bool]:
    """The settings, and whether this is a dry run."""
    file = ("file", Annotated[Path | None, _FILE, tyro.conf.Positional], None)
    dry_run = ("dry_run", Annotated[bool, _DRY_RUN], False)
    flags = to_dict(parse(_flags(TrainConfig, file, dry_run), "train", arguments))
    dry = flags.pop("dry_run")
    return _settings(flags), dry


def _settings(flags: dict[str, Any]) -> TrainConfig:
    """The flags that are given, over a settings file; with no file and no data, over the run's own."""
    if "file" in flags:
        return TrainConfig.from_toml(flags.pop("file")).override(flags)
    if "path" in flags["data"]:
        return TrainConfig().override(flags)
    from tokenloom.trainer.setup.resume import settings_to_continue

    return settings_to_continue(flags.get("out"), flags.get("resume_from")).override(flags)


def field_docs(cls: type) -> dict[str, str]:
    """The string under each field of a dataclass, which Python itself throws away."""
    definition = ast.parse(inspect.getsource(cls)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): ast.literal_eval(doc.value)
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


def _flags(cls: Any, *extra: tuple[str, Any, Any]) -> Any:
    """A twin of `cls` whose fields default to None, which tells a given flag from an absent one."""
    fields, docs = list(extra), field_docs(cls)
    for field in dataclasses.fields(cls):
        hint: Any = field.type
        if dataclasses.is_dataclass(hint):
            section = _flags(hint)
            fields.append((field.name, section, section()))
        elif not any(map(dataclasses.is_dataclass, typing.get_args(hint))):  # Lists of tables are for files.
            default = "" if field.default in (None, ()) else f"(default: {str(field.default).lower()})"
            option = tyro.conf.arg(help=docs[field.name], help_behavior_hint=default)
            spelling = (_BOOLEAN, tyro.conf.FlagConversionOff) if hint in (bool, bool | None) else ()
            fields.append((field.name, Annotated[hint | None, option, *spelling], None))
    return dataclasses.make_dataclass(cls.__name__, fields, frozen=True, namespace={"__doc__": cls.__doc__})


_BOOLEAN = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="{true,false}",
    instance_from_str=lambda words: _boolean(words[0]),
    is_instance=lambda value: isinstance(value, bool | types.NoneType),
    str_from_instance=lambda value: [str(value).lower()],
)


def _boolean(word: str) -> bool:
    if word.lower() not in _BOOLEANS:
        raise ValueError(f"expected true or false, not {word!r}")
    return _BOOLEANS[word.lower()]
