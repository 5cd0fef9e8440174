"""Helpers for the fields of a record, which is one JSON object or one row of a table."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tokenloom.core.errors import InputError

Records = Iterator[tuple[int, Any]]  # A reader yields each record after its line or row number, counted from 1.


@lru_cache(maxsize=1024)  # Every record of a file repeats the same few names.
def normalize_name(name: str) -> str:
    """Return the form in which field names are compared. It ignores letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def walk_fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every field of a nested record with its dotted name. An object comes before the fields inside it."""
    for key, value in record.items():
        yield prefix + key, value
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
