"""Parse a command's arguments with tyro, reading each value as a settings file would."""

import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from tokenloom.core.errors import require
from tokenloom.core.settings import convert

_REGISTRY = ConstructorRegistry()
_PER_CAMERA = re.compile(r"--((\w+\.)?cameras|vision\.(size|crop|rotate|flip|channels))(=|$)")


def parse(arguments_type: Any, program: str, words: Sequence[str]) -> Any:
    """Return an instance of the dataclass `arguments_type`. On --help or a mistake, print a message and exit."""
    flags = [word.partition("=")[0] for word in words if _PER_CAMERA.match(word)]
    for flag in flags:  # The last would win, and the other camera would lose its setting.
        require(flags.count(flag) == 1, f"{flag} is given twice. Give it once, with all its values after it.")
    markers = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName)
    return tyro.cli(arguments_type, prog=program, args=words, config=markers, registry=_REGISTRY)


@_REGISTRY.primitive_rule
def _reader(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Choose how one word becomes a value of this type. None leaves the type to tyro."""
    hint = info.type
    if typing.get_args(hint)[1:] == (types.NoneType,):  # None cannot be typed, so `X | None` is read as X.
        hint = typing.get_args(hint)[0]
    if hint is bool:  # This is for settings. tyro itself reads a switch such as --json, which takes no value.
        return _spec("[true|false]", lambda word: convert(Literal["true", "false"], word, "It") == "true")
    if hint == int | str:  # A column is given by number or by name, and "2k" is a name.
        return _spec("INT|STR", lambda word: int(word) if re.fullmatch(r"[-+]?\d(_?\d)*", word) else word)
    if hint is int:
        return _spec("INT", lambda word: convert(int, word, "It"))
    if typing.get_origin(hint) is Literal:
        return _spec("{" + ",".join(typing.get_args(hint)) + "}", lambda word: convert(hint, word, "It"))
    return None


def _spec(metavar: str, read: Callable[[str], Any]) -> PrimitiveConstructorSpec:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda value: isinstance(value, int | str | types.NoneType),
        str_from_instance=lambda value: [str(value)],
    )
