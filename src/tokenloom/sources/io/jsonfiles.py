"""Records from JSON and JSON Lines, streamed, each with the line that it starts on."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.decoding import MAX_RECORD_CHARS, TOO_LONG, line_error, read_lines, read_text
from tokenloom.sources.text.columns import fold, is_turn

TOO_DEEP = "a record is nested too deeply (500 levels are safe). Flatten it."

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # files joined end to end keep their byte-order marks
_COLLECTIONS = {"data", "texts", "documents", "records", "items", "rows"}


def read_json_lines(path: Path, encoding: str | None = None, names: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
    """The value on each line that is not blank. A misnamed JSON array is read as `read_json` would."""
    if starts_array(path, encoding):
        yield from read_json(path, encoding, names)
        return
    for line, text in enumerate(read_lines(path, encoding), 1):
        if text := text.strip(" \t\ufeff"):
            try:
                yield line, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                advice = "Repair it; a file whose records span lines must be named .json."
                raise line_error(path, line, _explain(error, advice)) from None


def starts_array(path: Path, encoding: str | None = None) -> bool:
    """Whether the first value in the file is an array."""
    return _Window(path, encoding).peek() == "["


def read_json(path: Path, encoding: str | None = None, names: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
    """The items of an array, of the one array that an object wraps, or else each top-level value.

    `names` are folded field names that the caller expects: an object that holds one is itself a record.
    """
    window = _Window(path, encoding)
    if window.peek() == "{":
        # A wrapper differs from a record only once its end is seen, so this takes a pass of its own.
        wrapped = _wrapped_key(window, names)
        if wrapped is not None:
            window = _Window(path, encoding)
            for key in window.fields():
                if key == wrapped:
                    yield from window.items()
                else:
                    window.value()
            return
    yield from read_values(path, encoding)


def read_values(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """The items of each top-level array, and each other top-level value as it is."""
    window = _Window(path, encoding)
    while start := window.peek():
        yield from window.items() if start == "[" else [window.value()]


def _wrapped_key(window: "_Window", names: Collection[str]) -> str | None:
    """The key of the array of records, if the file is one object that wraps such an array."""
    keys, objects, strings = [], [], []
    for key in window.fields():
        keys.append(key)
        if window.peek() != "[":
            window.value()
            continue
        items = window.items()
        _, first = next(items, (0, None))
        if isinstance(first, dict) and not is_turn(first):
            objects.append(key)
        elif isinstance(first, str):
            strings.append(key)
        for _ in items:
            pass
    if window.peek() or any(fold(key) in names for key in keys):
        return None
    arrays = objects or [key for key in strings if len(keys) == 1 or fold(key) in _COLLECTIONS]
    return arrays[0] if len(arrays) == 1 else None


def _explain(error: Exception, advice: str = "Repair it, or export the file again.") -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"invalid JSON ({getattr(error, 'msg', error)}). {advice}"


class _Window:
    """A cursor over JSON text that holds only the value being read, and a little more."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.pieces = path, read_text(path, encoding)
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            self._advance(_SPACE.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._extend():
                return self.text[self.position : self.position + 1]

    def value(self) -> tuple[int, Any]:
        """Read one value; return it after the line that it starts on."""
        self.peek()
        line = self.line
        while True:
            # Near the window's edge, a failure or a number may be just a value cut short.
            edge = len(self.text) - 16
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                if (error.pos > edge or error.msg.startswith("Unterminated")) and self._extend():
                    continue
                self._advance(error.pos)
                raise self._error(_explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_explain(error)) from None
            if end - self.position > MAX_RECORD_CHARS:
                raise self._error(TOO_LONG)
            if end <= edge or not self._extend():
                self._advance(end)
                return line, value

    def items(self) -> Iterator[tuple[int, Any]]:
        """Read an array, an item at a time."""
        return (self.value() for _ in self._members("[", "]"))

    def fields(self) -> Iterator[str]:
        """Read an object, a key at a time. The caller reads each key's value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                self._expect('"')
            _, key = self.value()
            self._expect(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._expect(",")
                yield
        self._expect(closing)

    def _expect(self, mark: str) -> None:
        if (found := self.peek()) != mark:
            raise self._error(_explain(ValueError(f"Expecting {mark!r}" if found else "The file ends early")))
        self.position += 1

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _extend(self) -> bool:
        """Drop what was read and double the rest, so that a long value is parsed only a few times."""
        parts = [self.text[self.position :]]
        size = held = len(parts[0])
        if held > MAX_RECORD_CHARS:
            raise self._error(TOO_LONG)
        while size <= min(2 * held, MAX_RECORD_CHARS) and (piece := next(self.pieces, "")):
            parts.append(piece)
            size += len(piece)
        if size > held:
            self.text, self.position = "".join(parts), 0
        return size > held

    def _error(self, problem: str) -> InputError:
        return line_error(self.path, self.line, problem)
