"""Bytes to text: gunzip, decode and normalise line ends, a block at a time."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.encodings import contradicts, is_mostly_utf8, legacy_encoding, marked_encoding, wide_encoding

logger = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 20
SAMPLE_BYTES = 1 << 16
MAX_RECORD_CHARS = 64_000_000
TOO_LONG = f"the record is longer than {MAX_RECORD_CHARS:,} characters. Split it, or save it as a .txt file."
FREE_BYTES, MAX_RATIO = 1 << 27, 200
_BINARY = "this is binary data (such as a NUL byte), not text. Remove it, or export the file as text."
_INVALID = (
    "this is not valid {}. Repair the line, or name the file's encoding with --data.encoding "
    "(such as cp1252, cp1251, gbk or shift_jis)."
)


def line_error(path: Path, line: int, problem: str) -> InputError:
    """An error that points at a line of a file, counted from 1."""
    return InputError(f"{path}, line {line}: {problem}")


def check_unpacking(name: object, unpacked: int, stored: int) -> None:
    """Refuse a decompression bomb. Real data shrinks 3 to 30 times."""
    require(
        unpacked <= max(FREE_BYTES, MAX_RATIO * stored),
        f"{name} unpacks to {unpacked:,} bytes or more, over {MAX_RATIO} times its size. "
        "If that is right, save it without compression.",
    )


def read_blocks(path: Path) -> Iterator[bytes]:
    """The bytes of a file, gunzipped if its content (whatever its name) is gzip."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            for number, block in enumerate(iter(partial(stream.read, BLOCK_BYTES), b"")):
                if stream is not file:
                    check_unpacking(path, number * BLOCK_BYTES, file.tell())
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --data.path.") from None


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text of a file in non-empty pieces, without a byte-order mark and with `\\n` line ends.

    A byte-order mark overrides `encoding`. With neither, the encoding is detected or the file is refused.
    """
    if encoding:
        _check_encoding(encoding)
    blocks = read_blocks(path)
    block = next(blocks, b"")
    if block.startswith((b"%PDF-", b"PK\x03\x04", b"\xff\xd8\xff", b"\x89PNG")):
        raise line_error(path, 1, _BINARY)
    encoding = marked_encoding(block) or encoding or wide_encoding(block[:4096])
    if encoding and contradicts(block[:SAMPLE_BYTES], encoding):
        logger.warning("%s looks like UTF-8, but --data.encoding has it read as %s.", path, encoding)
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, started = 1, False
    for following in chain(blocks, [b""]):
        # ASCII reads the same in every candidate, so the choice waits for the first other byte.
        if not encoding and not block.isascii():
            encoding = _detect(path, block + following[:SAMPLE_BYTES])
            decoder = codecs.getincrementaldecoder(encoding)()
        problem = None
        try:
            piece = decoder.decode(block, final=not following)
        except UnicodeError as error:
            valid = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            piece = valid.decode(encoding or "utf-8", "replace")
            problem = _BINARY if b"\0\0\0\0" in block else _INVALID.format(encoding)
        if "\0" in piece:
            piece, problem = piece[: piece.index("\0")], _BINARY
        piece = newlines.decode(piece, final=not following or bool(problem))
        line += piece.count("\n")
        if problem:
            raise line_error(path, line, problem)
        if piece := piece if started else piece.lstrip("\ufeff"):
            yield piece
        started, block = True, following


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines of a file without their ends. Unlike `str.splitlines`, U+2028 and its kin end no line."""
    line, rest = 1, ""
    for piece in read_text(path, encoding):
        lines = piece.split("\n")
        lines[0] = rest + lines[0]
        if len(lines[0]) > MAX_RECORD_CHARS:
            raise line_error(path, line, TOO_LONG)
        rest = lines.pop()
        line += len(lines)
        yield from lines
    if rest:
        yield rest


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)  # unlike codecs.lookup, this also refuses "base64" and "zip"
    except (LookupError, ValueError):
        raise InputError(f"--data.encoding {encoding!r} is unknown. Try utf-8, cp1252 or gbk.") from None


def _detect(path: Path, data: bytes) -> str:
    """The encoding of `data`. Where no guess is safe it is UTF-8, which then fails at the right line."""
    start = len(data) - len(data.lstrip(bytes(range(128))))
    sample = data[max(0, start - 256) : start + SAMPLE_BYTES]
    if b"\0" in sample or is_mostly_utf8(sample) or not (encoding := legacy_encoding(sample)):
        return "utf-8"
    logger.warning("Reading %s as %s. If that is wrong, set --data.encoding.", path, encoding)
    return encoding
