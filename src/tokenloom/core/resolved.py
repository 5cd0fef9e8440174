"""From settings in which None means "choose for me" to a type in which everything is chosen."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")


def narrow(resolved_type: type[T], settings: object, **derived: Any) -> T:
    """Build the dataclass `resolved_type` from `derived` and the fields of `settings` that have the same names."""
    names = [field.name for field in dataclasses.fields(resolved_type)]  # type: ignore[arg-type]
    values = {name: getattr(settings, name) for name in names if name not in derived} | derived
    unresolved = [name for name, value in values.items() if value is None]
    assert not unresolved, f"{resolved_type.__name__} needs a value for {', '.join(unresolved)}."
    return resolved_type(**values)
