"""Read text that is already tokenized: the .bin files of nanoGPT and llm.c, and columns such as `input_ids`."""

import struct
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import Fields, normalize_name, parse_embedded
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import RECORD_READERS, TOKEN_SUFFIX, format_suffix, record_location
from tokenloom.sources.io.streams import read_blocks
from tokenloom.sources.text.columns import TEXT_COLUMNS

Ids = NDArray[np.uint32]

_ID_COLUMN = "input_ids"
_MASK_COLUMNS = ("labels", "lossmask", "completionmask", "assistantmasks")
_LLMC_HEADER_BYTES = 1024  # 256 int32: a magic number, a version, the number of tokens, and zeros.
_LLMC_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}
_SAMPLE_BYTES = 1 << 16
_SAMPLE_ROWS = 64
_MIN_PACKED_LENGTH = 32


class Vocabulary(NamedTuple):
    """What the reader needs to know of the tokenizer."""

    size: int
    separators: Collection[int]
    """The ids between documents: the end of text, and a BOS token."""
    padding: Collection[int]


def holds_ids(path: Path, column: str | None, encoding: str | None) -> bool:
    """Whether this is a token file, or its first record has ids in `column`, or by default has ids and no text."""
    if (reader := RECORD_READERS.get(format_suffix(path))) is None:
        return format_suffix(path) == TOKEN_SUFFIX
    names = {normalize_name(column)} if column else {*TEXT_COLUMNS, normalize_name(_ID_COLUMN)}
    _, record = next(reader(path, encoding, names, Notes(skip_bad_records=True)), (0, None))
    fields = Fields(record if isinstance(record, dict) else {})
    value = parse_embedded(fields.peek(normalize_name(column or _ID_COLUMN)))
    if column:
        return isinstance(value, list) and bool(value) and type(value[0]) is int
    return isinstance(value, list) and not fields.has_any(TEXT_COLUMNS)


def read_ids(
    path: Path, column: str | None, encoding: str | None, vocabulary: Vocabulary, notes: Notes
) -> Iterator[tuple[Ids, bool]]:
    """Stretches of ids, each with whether a document ends after it. A separator among them ends one too."""
    if format_suffix(path) == TOKEN_SUFFIX:
        yield from ((ids, False) for ids in _read_token_file(path, vocabulary.size))
        return
    require(format_suffix(path) in RECORD_READERS, f"{path} is text among files of token ids. Put it in data.mix.")
    rows = _read_rows(path, column or _ID_COLUMN, encoding, vocabulary, notes)
    sample = list(islice(rows, _SAMPLE_ROWS))
    is_packed = _is_packed(sample, vocabulary)
    if is_packed:
        notes.remark("file(s) have rows of one length, which are read as one packed stream of documents.")
    yield from ((ids, not is_packed) for ids in chain(sample, rows))


def _read_token_file(path: Path, vocab_size: int) -> Iterator[Ids]:
    blocks = read_blocks(path)
    rest = next(blocks, b"")
    magic, version, promised = struct.unpack_from("<3i", rest.ljust(12, b"\0"))
    if width := _LLMC_WIDTHS.get((magic, version)):
        rest = rest[_LLMC_HEADER_BYTES:]
    else:
        # Narrow ids that are read as wider ones lie far outside any vocabulary.
        fitting = (
            w for w in (8, 4) if len(rest) % w == 0 and _ids(rest[:_SAMPLE_BYTES], w).max(initial=0) < vocab_size
        )
        width, promised = next(fitting, 2), None
    count = 0
    for block in chain(blocks, [b""]):
        whole = len(rest) - len(rest) % width
        ids, rest = _ids(rest[:whole], width), rest[whole:] + block
        try:
            yield _within(ids, vocab_size)
        except InputError as error:
            raise InputError(f"{path}: {error} A .bin file must hold token ids, and nothing else.") from None
        count += len(ids)
    require(not rest, f"{path} ends in the middle of a token. Copy it again.")
    require(promised in (None, count), f"{path} has {count:,} tokens, and its header says {promised}. Copy it again.")


def _ids(data: bytes, width: int) -> NDArray[Any]:
    return np.frombuffer(data, f"<u{width}")


def _read_rows(path: Path, column: str, encoding: str | None, vocabulary: Vocabulary, notes: Notes) -> Iterator[Ids]:
    names = {normalize_name(column), "attentionmask", *_MASK_COLUMNS}
    for number, record in RECORD_READERS[format_suffix(path)](path, encoding, names, notes):
        try:
            yield _row(Fields(record if isinstance(record, dict) else {}), column, vocabulary, notes)
        except InputError as error:
            notes.reject(InputError(f"{record_location(path, number)}: {error}"))


def _row(fields: Fields, column: str, vocabulary: Vocabulary, notes: Notes) -> Ids:
    """The ids of a record, without its padding."""
    ids = _integers(fields.take(normalize_name(column)), column)
    kept = ~np.isin(ids, list(vocabulary.padding))
    if (mask := fields.take("attentionmask")) is not None:
        kept = _integers(mask, "attention_mask", len(ids)) != 0
    for name in _MASK_COLUMNS:
        if isinstance(mask := parse_embedded(fields.peek(name)), list):
            values = _integers(fields.take(name), name, len(ids))[kept]
            if (values != (ids[kept] if name == "labels" else 1)).any():
                notes.warn(
                    "record(s) have labels or a loss mask, which is not used: every token is trained on. To train on "
                    "the answers alone, give the chats as text."
                )
    notes.remark("token(s) of padding are left out.", int((~kept).sum()))
    fields.report_unused(notes)
    return _within(ids[kept], vocabulary.size)


def _integers(value: object, name: str, length: int | None = None) -> NDArray[Any]:
    value = parse_embedded(value)
    is_sound = isinstance(value, list) and {int, bool}.issuperset(map(type, value))
    require(is_sound, f"expected a list of integers in the column {name!r}, found {value!r:.60}.")
    values = np.array(value)
    require(length in (None, len(values)), f"{name!r} has {len(values):,} values for {length} ids.")
    return values


def _within(ids: NDArray[Any], vocab_size: int) -> Ids:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(
            f"the id {outside[0]} lies outside the tokenizer's vocabulary of {vocab_size:,}. Name the tokenizer that "
            "wrote these ids as --tokenizer.path."
        )
    return ids.astype("<u4")


def _is_packed(rows: list[Ids], vocabulary: Vocabulary) -> bool:
    """Packed rows are cut at a fixed length, whatever the documents. The last may be shorter, and none is padded."""
    is_padded = any(np.isin(end, list(vocabulary.separators)).all() for row in rows for end in (row[:3], row[-3:]))
    lengths = {len(row) for row in rows[:-1]}
    return (
        len(rows) > 2 and len(lengths) == 1 and min(lengths) >= max(_MIN_PACKED_LENGTH, len(rows[-1])) and not is_padded
    )
