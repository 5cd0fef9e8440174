"""Helpers for the fields of a record, which is one JSON object or one row of a table."""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.notes import Notes

Records = Iterator[tuple[int, Any]]  # A reader yields each record after its line or row number, counted from 1.

_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


@lru_cache(maxsize=1024)  # Every record of a file repeats the same few names.
def normalize_name(name: str) -> str:
    """Return the form in which field names are compared. It ignores letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def walk_fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every field of a nested record with its dotted name. An object comes before the fields inside it."""
    for key, value in record.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from walk_fields(value, f"{prefix}{key}.")


def clean_text(text: str) -> str:
    """Normalize the line ends of a field to `\\n`. Refuse a lone surrogate, which JSON allows but UTF-8 does not."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{text[error.start]!a} is a lone surrogate, half of a character. Remove it.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def is_message(value: object) -> bool:
    """Whether `value` is one message of a chat, in the OpenAI or the ShareGPT format."""
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def is_null(value: object) -> bool:
    """pandas writes NaN for a null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_flag(value: object) -> bool | None:
    """The truth that a boolean, a 0 or 1, or a table's cell such as "FALSE" stands for. None for any other value."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def parse_embedded(value: Any) -> Any:
    """Parse a string that holds JSON, or the Python literal that pandas writes to a CSV cell. Keep anything else."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
        if value.startswith(("[{'", "[['", "[('")) and len(value) < 1_000_000:
            return ast.literal_eval(re.sub(r"\}\n \{", "}, {", value))  # NumPy prints arrays without commas.
        return json.loads(value)
    return value


class Fields:
    """The fields of one object, by their normalized names. A reader takes those that it uses, and reports the rest.

    So a key that nobody foresaw is reported too. A null counts as absent.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._left: dict[str, tuple[str, Any]] = {}
        self.update(values)

    def update(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if not is_null(value):
                name = normalize_name(str(key))
                self._left[f"{name} {key}" if name in self._left else name] = str(key), value

    def __len__(self) -> int:
        return len(self._left)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has_any(self, names: Iterable[str]) -> bool:
        return not self._left.keys().isdisjoint(names)

    def peek(self, name: str) -> Any:
        return self._left[name][1] if name in self._left else None

    def take(self, *names: str) -> Any:
        """The value of the first name that is present. Blanks come last: a table writes them for absent values."""
        value = None
        for name in names:
            if name in self._left and (value := self._left.pop(name)[1]) != "":
                break
        return value

    def report_unused(self, notes: Notes, owner: str = "record") -> None:
        for key, value in self._left.values():
            if value not in ("", [], {}):
                notes.unused_key(key, owner)
