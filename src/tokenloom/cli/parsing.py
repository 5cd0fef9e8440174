"""What the verbs share: reading their arguments, and printing their results."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import tyro

T = TypeVar("T")


def parse(cls: type[T], verb: str, arguments: Sequence[str]) -> T:
    markers = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    return tyro.cli(cls, prog=f"tokenloom {verb}", args=arguments, config=markers)


def print_result(values: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(values))
        return
    width = max(map(len, values))
    for name, value in values.items():
        lines = value if isinstance(value, list) else [value]
        print(f"{name.replace('_', ' '):{width}}  " + f"\n{'':{width}}  ".join(map(_show, lines)))


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_show(each)}" for name, each in value.items())
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)
