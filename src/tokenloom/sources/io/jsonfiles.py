"""Stream the records of JSON and JSON Lines files, each with the number of the line that it starts on."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.fields import Records, is_message, normalize_name
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.streams import MAX_RECORD_CHARS, TOO_LONG, line_error, read_lines, read_text

TOO_DEEP = "a record is nested too deeply (500 levels are safe). Flatten it."

_DECODER = json.JSONDecoder()
_TOKEN_START = re.compile(r"[^ \t\n\ufeff]")  # Concatenated files keep their byte-order marks.
_WRAPPER_KEYS = {"data", "texts", "documents", "records", "items", "rows"}


def read_jsonl_records(path: Path, encoding: str | None, names: Collection[str], notes: Notes) -> Records:
    """Yield the value on each line that is not blank. A JSON array with the wrong suffix is read as JSON."""
    if starts_with_array(path, encoding):
        yield from read_json_values(path, encoding)
        return
    for line, text in enumerate(read_lines(path, encoding), 1):
        if text := text.strip(" \t\ufeff"):
            try:
                value = _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                advice = "Repair it; a file whose records span lines must be named .json."
                notes.reject(line_error(path, line, _describe(error, advice)))
            else:
                yield line, value


def read_json_records(path: Path, encoding: str | None, names: Collection[str], notes: Notes) -> Records:
    """Like `read_json_values`, but a wrapper such as `{"version": 1, "data": [...]}` yields the items of its array.

    `names` are the normalized field names that the caller expects. An object that has one is a record, not a wrapper.
    """
    # A wrapper can be told from a record only at its end, so finding it takes a pass of its own.
    wrapped_key = _find_wrapped_key(_JsonCursor(path, encoding), names)
    if wrapped_key is None:
        yield from read_json_values(path, encoding)
        return
    cursor = _JsonCursor(path, encoding)
    for key in cursor.read_keys():
        if key == wrapped_key:
            yield from cursor.read_items()
        else:
            cursor.read_value()
            notes.unused_key(key, "file")


def read_json_values(path: Path, encoding: str | None = None) -> Records:
    """Yield the items of each top-level array, and every other top-level value as it is."""
    cursor = _JsonCursor(path, encoding)
    while start := cursor.peek():
        yield from cursor.read_items() if start == "[" else [cursor.read_value()]


def starts_with_array(path: Path, encoding: str | None = None) -> bool:
    """Whether the first value in the file is an array."""
    return _JsonCursor(path, encoding).peek() == "["


def _find_wrapped_key(cursor: "_JsonCursor", names: Collection[str]) -> str | None:
    """Return the key of the array of records, if the file is one object that wraps exactly one such array."""
    if cursor.peek() != "{":
        return None
    keys, object_arrays, string_arrays = [], [], []
    for key in cursor.read_keys():
        keys.append(key)
        if cursor.peek() != "[":
            cursor.read_value()
            continue
        for index, (_, item) in enumerate(cursor.read_items()):
            if index == 0 and isinstance(item, dict) and not is_message(item):
                object_arrays.append(key)
            elif index == 0 and isinstance(item, str):
                string_arrays.append(key)
    if cursor.peek() or any(normalize_name(key) in names for key in keys):
        return None
    arrays = object_arrays or [key for key in string_arrays if len(keys) == 1 or normalize_name(key) in _WRAPPER_KEYS]
    return arrays[0] if len(arrays) == 1 else None


def _describe(error: Exception, advice: str = "Repair it, or export the file again.") -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"invalid JSON ({getattr(error, 'msg', error)}). {advice}"


class _JsonCursor:
    """Steps through the outer array or object of a JSON file, and has Python's `json` parse each value in it.

    Only the current value is held in memory. ijson would do the same, but users would lose three things:

    - It refuses `NaN` and `Infinity`, which `json.dump` writes for pandas' missing values and for sensor dropouts.
    - It has no line numbers, so neither a syntax error nor a bad record could be found in a large file.
    - Its C parser silently turns half of a surrogate pair into "?", where we refuse the damaged text.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.pieces = read_text(path, encoding)
        self.buffer = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while not (token := _TOKEN_START.search(self.buffer, self.position)):
            self._advance(len(self.buffer))
            if not self._refill():
                return ""
        self._advance(token.start())
        return token[0]

    def read_value(self) -> tuple[int, Any]:
        """Parse one value. Return the line that it starts on, and the value."""
        self.peek()
        line = self.line
        while True:
            # Near the end of the buffer, a syntax error or a number may only be a value that is cut short.
            edge = len(self.buffer) - 16
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                if (error.pos > edge or error.msg.startswith("Unterminated")) and self._refill():
                    continue
                self._advance(error.pos)
                raise self._error(_describe(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_describe(error)) from None
            if end - self.position > MAX_RECORD_CHARS:
                raise self._error(TOO_LONG)
            if end <= edge or not self._refill():
                self._advance(end)
                return line, value

    def read_items(self) -> Records:
        """Parse an array, one item at a time."""
        return (self.read_value() for _ in self._members("[", "]"))

    def read_keys(self) -> Iterator[str]:
        """Parse an object, one key at a time. The caller must read the value of each key."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                self._expect('"')
            _, key = self.read_value()
            self._expect(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Consume the brackets and commas of an array or object, and pause before each of its members."""
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._expect(",")
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self._error(_describe(ValueError(f"Expecting {character!r}" if found else "The file ends early")))
        self.position += 1

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _refill(self) -> bool:
        """Drop the parsed text and double the rest, so that a long value is parsed only a few times.

        Returns false at the end of the file.
        """
        parts = [self.buffer[self.position :]]
        size = unparsed = len(parts[0])
        if unparsed > MAX_RECORD_CHARS:
            raise self._error(TOO_LONG)
        while size <= min(2 * unparsed, MAX_RECORD_CHARS) and (piece := next(self.pieces, "")):
            parts.append(piece)
            size += len(piece)
        if size > unparsed:
            self.buffer, self.position = "".join(parts), 0
        return size > unparsed

    def _error(self, problem: str) -> InputError:
        return line_error(self.path, self.line, problem)
