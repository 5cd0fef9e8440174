"""Convert frozen dataclasses to and from plain dicts. An unknown key or a value of the wrong type is refused.

Flags, TOML files and overrides all pass through `convert`, so shorthand such as 20k or bf16 means the same in each.
"""

import contextlib
import dataclasses
import os
import re
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, TypeVar

from tokenloom.core.errors import InputError, require, suggest

T = TypeVar("T")

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "text in quotes"}
_ABBREVIATIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "wsd": "warmup_stable_decay"}
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
# The lengths are bounded, so that 1e999999999 is refused instead of computed.
_COUNT = re.compile(r"(?P<number>[-+]?\d(_?\d){0,99}(?P<decimals>(\.\d{1,99})?(e[-+]?\d\d?)?))(?P<suffix>[kmb]?)")
_PATH_KEYS = ("path", "out", "init", "space", "resume_from", "search", "validation_path", "chat_template")
# Lists that may be given as their only item.
_ONE_OR_SEVERAL = re.compile(r"vision\..*|questions\.path|.*(cameras|\.include|\.exclude)")
BACKSLASHES = "In double quotes, a backslash begins an escape. Write a Windows path with /, or in 'single quotes'."


def from_dict(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass `cls` from nested dicts. `prefix` is put before each key in errors."""
    hints = typing.get_type_hints(cls)
    arguments = {}
    for key, value in values.items():
        name = normalize_key(key)
        if name not in hints:
            raise InputError(f"Unknown setting {prefix}{key}. {_suggest_key(cls, prefix, name)}")
        require(name not in arguments, f"{prefix}{name} is given twice.")
        arguments[name] = convert(hints[name], value, prefix + name)
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(has_default or field.name in arguments, f"The setting {prefix}{field.name} is missing.")
    return cls(**arguments)


def normalize_key(key: str) -> str:
    """A key may be typed with dashes for underscores, and in any letter case."""
    return key.strip().lower().replace("-", "_")


def to_dict(settings: Any) -> Any:
    """Convert settings to nested dicts and lists of plain values. A setting that is None is left out."""
    if dataclasses.is_dataclass(settings):
        values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
        return {name: to_dict(value) for name, value in values.items() if value is not None}
    if isinstance(settings, tuple | list):
        return [to_dict(value) for value in settings]
    return os.fspath(settings) if isinstance(settings, os.PathLike) else settings


def override(settings: T, changes: Mapping[str, Any], alternatives: Sequence[Mapping[str, Any]] = ()) -> T:
    """Return a copy of `settings` with dotted keys changed, such as {"model.layers": 2}.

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
    """Return a copy of `settings` in which each field that is None takes its value from `defaults`."""
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)  # type: ignore[type-var]


def assignments(key: str, items: Sequence[str], example: str) -> dict[str, str]:
    """The names and values of a setting that is a list of NAME=VALUE."""
    pairs = [item.partition("=") for item in items]
    require(all(name.strip() and value for name, _, value in pairs), f"Write each of {key} like {example}.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Merge nested dicts into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def convert(hint: Any, value: Any, key: str) -> Any:
    """Check `value` against the type `hint`, and return its canonical form. `key` names the setting in errors."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(options, value, key)
    if origin is Literal:
        word = str(value).strip().lower()
        spellings = (word, _ABBREVIATIONS.get(word))
        value = next((option for option in options if str(option).lower() in spellings), value)
        require(value in options, f"{key} cannot be {value!r}. {suggest(str(value), map(str, options))}")
        return value
    if origin is tuple:
        if isinstance(value, str | int) and _ONE_OR_SEVERAL.fullmatch(key):
            value = [value]
        require(isinstance(value, list | tuple), f"{key} must be a list, not {value!r}.")
        return tuple(convert(options[0], item, key) for item in value)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        require(isinstance(value, Mapping), f"{key} is a section of settings, and cannot be {value!r}.")
        return from_dict(hint, value, f"{key}.")
    if hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if hint is int and isinstance(value, str | float):
        value = _expand_count(value)
    accepted = (int, float) if hint is float else hint
    # In Python a bool is an int, but `layers = true` is a mistake.
    has_right_type = isinstance(value, accepted) and isinstance(value, bool) == (hint is bool)
    require(has_right_type, f"{key} must be {_TYPE_NAMES[hint]}, not {value!r}.")
    require(hint is not float or abs(value) <= sys.float_info.max, f"{key} must be finite, not {value!r}.")
    if hint is str and key.rpartition(".")[2] in _PATH_KEYS:  # "data\new" is valid TOML, and holds a newline.
        require(not re.search("[\0-\x1f]", value), f"{key} is {value!r}. {BACKSLASHES}")
    return hint(value)


def _convert_union(options: Sequence[Any], value: Any, key: str) -> Any:
    """Convert `value` to the first of the types that accepts it."""
    if value is None and types.NoneType in options:
        return None
    if isinstance(value, str) and str in options:  # A column that is named "2k" is not column 2000.
        return convert(str, value, key)
    # The last type gives the error, so a list is judged by the list type, and any other value by a scalar type.
    is_list = isinstance(value, list | tuple)
    options = [option for option in options if option is not types.NoneType]
    *others, last = sorted(options, key=lambda option: (typing.get_origin(option) is tuple) == is_list)
    for option in others:
        with contextlib.suppress(InputError):
            return convert(option, value, key)
    return convert(last, value, key)


def _expand_count(value: str | float) -> int | str | float:
    """Return the integer that a count such as "20k", "1.5M" or 1e7 stands for, or else `value` as it is."""
    match = _COUNT.fullmatch(str(value).strip().lower())
    if not match:
        return value
    count = Fraction(match["number"]) * _MULTIPLIERS[match["suffix"]]
    # TOML and Python read 1e3 as the float 1000.0, so a whole float has to pass for a count. Below 1e1 nobody means
    # that: 1.0 is a fraction where the setting allows one, and 2.0 is a mistake.
    is_small_float = match["decimals"] and abs(count) < 10
    return value if count.denominator != 1 or is_small_float else int(count)


def _suggest_key(cls: type, prefix: str, name: str) -> str:
    """Return a sentence that offers the same name in a subsection, or else the nearest name in this section."""
    hints = typing.get_type_hints(cls)
    for section, hint in hints.items():
        if dataclasses.is_dataclass(hint) and name in typing.get_type_hints(hint):
            return f"Did you mean {prefix}{section}.{name}?"
    return suggest(name, hints).replace("Did you mean ", f"Did you mean {prefix}")
