"""Frozen dataclasses to and from plain dicts, strictly: no unknown key and no wrong type passes."""

import dataclasses
import os
import re
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from tokenloom.core.errors import InputError, require, suggest

T = TypeVar("T")

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "text in quotes"}
_PATHS = ("path", "out", "init", "space", "resume_from", "search")
BACKSLASHES = "In double quotes, a backslash begins an escape. Write a Windows path with /, or in 'single quotes'."


def from_dict(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass `cls` from nested dicts. Keys may use - for _, and any letter case."""
    hints = typing.get_type_hints(cls)
    arguments = {}
    for key, value in values.items():
        name = key.strip().lower().replace("-", "_")
        if name not in hints:
            raise InputError(f"Unknown setting {prefix}{key}. {_nearest_key(cls, prefix, name)}")
        require(name not in arguments, f"{prefix}{name} is given twice.")
        arguments[name] = _convert(hints[name], value, prefix + name)
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        optional = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        require(optional or field.name in arguments, f"The setting {prefix}{field.name} is missing.")
    return cls(**arguments)


def to_dict(settings: Any) -> Any:
    """Nested dicts and lists of plain values. A setting that is None is left out."""
    if dataclasses.is_dataclass(settings):
        values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
        return {name: to_dict(value) for name, value in values.items() if value is not None}
    if isinstance(settings, tuple | list):
        return [to_dict(value) for value in settings]
    return os.fspath(settings) if isinstance(settings, os.PathLike) else settings


def override(settings: T, changes: Mapping[str, Any], alternatives: Sequence[Mapping[str, Any]] = ()) -> T:
    """A copy of `settings` with dotted keys changed, such as {"model.layers": 2}.

    Each of `alternatives` maps keys that exclude each other to their unset values. Setting one of
    them unsets the rest.
    """
    values = to_dict(settings)
    changes = {key.replace("-", "_"): to_dict(value) for key, value in flatten(changes).items()}
    for group in alternatives:
        if any(changes.get(key) for key in group):
            changes = {key: value for key, value in group.items() if key not in changes} | changes
    for key, value in changes.items():
        *sections, name = key.split(".")
        table = values
        for section in sections:
            table = table.setdefault(section, {})
            require(isinstance(table, dict), f"Unknown setting {key}: {section} is not a section.")
        table[name] = value
    return from_dict(type(settings), values)


def fill(settings: T, **defaults: Any) -> T:
    """A copy of `settings` in which each field that is None takes its value from `defaults`."""
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)  # type: ignore[type-var]


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in options:
            return None
        # The last one gives the error, so that a list is judged as a list, and nothing else is.
        given = (option for option in options if option is not type(None))
        *others, last = sorted(given, key=lambda o: (typing.get_origin(o) is tuple) == isinstance(value, list | tuple))
        for option in others:
            try:
                return _convert(option, value, key)
            except InputError:
                continue
        return _convert(last, value, key)
    if origin is Literal:
        value = next((option for option in options if str(option).lower() == str(value).strip().lower()), value)
        require(value in options, f"{key} cannot be {value!r}. {suggest(str(value), options)}")
        return value
    if origin is tuple:
        require(isinstance(value, list | tuple), f"{key} must be a list, not {value!r}.")
        return tuple(_convert(options[0], item, key) for item in value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        require(isinstance(value, Mapping), f"{key} is a section of settings, and cannot be {value!r}.")
        return from_dict(hint, value, f"{key}.")
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    accepted = (int, float) if hint is float else hint
    right = isinstance(value, accepted) and isinstance(value, bool) == (hint is bool)
    require(right, f"{key} must be {_TYPE_NAMES[hint]}, not {value!r}.")
    require(hint is not float or abs(value) <= sys.float_info.max, f"{key} must be finite, not {value!r}.")
    if hint is str and key.rpartition(".")[2] in _PATHS:  # "data\new" is valid TOML, and has a line end in it.
        require(not re.search("[\0-\x1f]", value), f"{key} is {value!r}. {BACKSLASHES}")
    return hint(value)


def _nearest_key(cls: type, prefix: str, name: str) -> str:
    hints = typing.get_type_hints(cls)
    for section, hint in hints.items():
        if dataclasses.is_dataclass(hint) and name in typing.get_type_hints(hint):
            return f"Did you mean {prefix}{section}.{name}?"
    sentence = suggest(name, hints)
    return sentence.replace("Did you mean ", f"Did you mean {prefix}")
