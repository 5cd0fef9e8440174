"""A temporary file of the parsed records, so that the files are read once, however many passes follow."""

import hashlib
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from tokenloom.sources.text.documents import Document
from tokenloom.sources.text.messages import Chat

_PASSAGE_CHARACTERS = 1 << 14
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class Passage(NamedTuple):
    """A plain document among chats, or a part of a long one."""

    text: str
    is_first: bool
    is_last: bool


Record = list[Chat] | Passage


@dataclass
class SpooledFile:
    """Where the records of one file begin in the spool, and the characters in each."""

    offset: int
    sizes: list[int] = field(default_factory=list)
    digest: bytes = b""
    """A hash of the records. It does not depend on the file's name, format or encoding."""


def append(spool: BinaryIO, items: Iterable[tuple[str, list[Chat] | Document]], hashed: bool) -> SpooledFile:
    """Write the records of one file, each with its location. Only several files need to be `hashed`, to sort them."""
    file, digest = SpooledFile(spool.seek(0, 2)), hashlib.sha256()
    for location, item in items:
        for record in _passages(item) if isinstance(item, Document) else [item]:
            pickle.dump((location, record), spool)
            file.sizes.append(_characters(record))
            if hashed:
                digest.update(repr(record).encode())
    file.digest = digest.digest()
    return file


def read(spool: BinaryIO, files: Sequence[SpooledFile]) -> Iterator[tuple[str, Record]]:
    for file in files:
        spool.seek(file.offset)
        for _ in file.sizes:
            yield pickle.load(spool)  # The spool has no name, so it holds only what `append` wrote.


def _passages(document: Document) -> Iterator[Passage]:
    text, is_first = "", True
    for piece in document.pieces:
        text, start = text + piece, 0
        while len(text) - start > _PASSAGE_CHARACTERS:
            words = _LAST_WORD_END.match(text, start, start + _PASSAGE_CHARACTERS)
            stop = words.end() if words else start + _PASSAGE_CHARACTERS
            yield Passage(text[start:stop], is_first, False)
            start, is_first = stop, False
        text = text[start:]
    yield Passage(text, is_first, True)


def _characters(record: Record) -> int:
    if isinstance(record, Passage):
        return len(record.text)
    return sum(len(message["content"]) for message in record[0].messages)
