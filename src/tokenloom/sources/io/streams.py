"""Stream a file as bytes, text or lines: decompress it, decode it and normalize its line ends, a block at a time."""

import codecs
import io
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain
from pathlib import Path

from tokenloom.core.charset import SAMPLE_BYTES, UTF_8, detect_encoding, is_plain_ascii
from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.compression import compression_of, decompress, is_compressed

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 20
MAX_RECORD_CHARS = 64_000_000
TOO_LONG = f"the record is longer than {MAX_RECORD_CHARS:,} characters. Split it, or save it as a .txt file."
# Any file may decompress to UNCHECKED_BYTES. Beyond that size, its compression ratio is limited.
UNCHECKED_BYTES = 1 << 27
_MAX_COMPRESSION_RATIO = 200

_BINARY_MAGIC = (b"%PDF-", b"PK\x03\x04", b"\xff\xd8\xff", b"\x89PNG")  # PDF, zip (and Office), JPEG and PNG.
_CONTROL = re.compile("[\0-\x06]")  # Text may ring a bell or hold an escape, but has none of these.
_BINARY = "this is binary data (such as a NUL byte), not text. Remove it, or export the file as text."
ENCODING_FLAG = ContextVar("ENCODING_FLAG", default="--data.encoding")
"""The flag that sets the encoding of the file being read, for messages."""
_INVALID = (
    "this is not valid {}. Repair the line, or name the file's encoding with {} "
    "(such as cp1252, cp1251, gbk or shift_jis)."
)


def line_error(path: Path, line: int, problem: str) -> InputError:
    """Build an error that points at a line of a file, counted from 1."""
    return InputError(f"{path}, line {line}: {problem}")


class UnreadableFile(InputError):
    """A file is damaged, or is not of the format that its name says."""


@contextmanager
def blame_file(path: object, problem: str = "damaged or laid out unusually") -> Iterator[None]:
    """Report a failure inside a file format's library as an `InputError` that names the file and keeps the cause.

    h5py, zarr, its codecs, zipfile, pyarrow and the backends of xopen share no exception class for bad input.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnreadableFile(f"Cannot read {path}: it is {problem} ({cause}). Copy or export it again.") from error


def check_decompressed_size(name: object, decompressed: int, stored: int) -> None:
    """Refuse a decompression bomb. Real data has a compression ratio between 3 and 30."""
    require(
        decompressed <= max(UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * stored),
        f"{name} unpacks to {decompressed:,} bytes or more, over {_MAX_COMPRESSION_RATIO} times its size. "
        "If that is right, save it without compression.",
    )


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yield the bytes of a file in blocks. Compression is recognized by the content, whatever the file is named."""
    try:
        with path.open("rb") as file:
            if not (compression := compression_of(file)):
                yield from iter(partial(file.read, BLOCK_BYTES), b"")
                return
            with blame_file(path, f"a truncated or damaged {compression} file"):
                for number, block in enumerate(decompress(file, compression, BLOCK_BYTES)):
                    check_decompressed_size(path, number * BLOCK_BYTES, file.tell())
                    yield block
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --data.path.") from None


@contextmanager
def decompressed(path: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy of a compressed one, for the formats that are not read in order."""
    if not is_compressed(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
        with (copy := Path(folder, path.stem)).open("wb") as file:
            file.writelines(read_blocks(path))
        yield copy


def is_text(path: Path, encoding: str | None) -> bool:
    """Whether the first block of a file is text: in UTF-8, or else in the given or the detected encoding."""
    if not path.is_file():
        return False
    with suppress(InputError, UnicodeError):
        block = next(read_blocks(path), b"")
        is_whole = len(block) < BLOCK_BYTES
        try:
            text = _make_decoder("utf-8").decode(block, is_whole)
        except UnicodeError:
            if b"\0\0\0\0" in block:  # This spares most binaries the slow detection.
                return False
            text = _make_decoder(encoding or detect_encoding(block)).decode(block, is_whole)
        return not block.startswith(_BINARY_MAGIC) and not _CONTROL.search(text)
    return False


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the text of a file in non-empty pieces, without a byte-order mark and with `\\n` line ends.

    `encoding` is the value of --data.encoding. Bytes that do not decode raise an `InputError` with their line.
    """
    codec = encoding or "utf-8"
    decoder = _make_decoder(codec)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    blocks = read_blocks(path)
    block = next(blocks, b"")
    if block.startswith(_BINARY_MAGIC):
        raise line_error(path, 1, _BINARY)
    line, detected = 1, False
    for number, following in enumerate(chain(blocks, [b""])):
        # A large file may begin with many blocks of ASCII, so detection waits for the first other byte.
        if not detected and not is_plain_ascii(block):
            detected = True
            if (chosen := _choose_encoding(path, block + following[:SAMPLE_BYTES], encoding)) != codec:
                codec, decoder = chosen, _make_decoder(chosen)
        problem = None
        try:
            piece = decoder.decode(block, final=not following)
        except UnicodeError as error:
            # The text before the bad byte is decoded only to count its lines.
            valid = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            piece = valid.decode(codec, "replace")
            problem = _BINARY if b"\0\0\0\0" in block else _INVALID.format(codec, ENCODING_FLAG.get())
        if "\0" in piece:
            piece, problem = piece[: piece.index("\0")], _BINARY
        piece = newlines.decode(piece, final=not following or bool(problem))
        line += piece.count("\n")
        if problem:
            raise line_error(path, line, problem)
        if number == 0:
            piece = piece.lstrip("\ufeff")
        if piece:
            yield piece
        block = following


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a file without their ends. Unlike `str.splitlines`, it does not split at U+2028."""
    line, unfinished = 1, ""
    for piece in read_text(path, encoding):
        lines = piece.split("\n")
        lines[0] = unfinished + lines[0]
        if len(lines[0]) > MAX_RECORD_CHARS:
            raise line_error(path, line, TOO_LONG)
        unfinished = lines.pop()
        line += len(lines)
        yield from lines
    if unfinished:
        yield unfinished


def _make_decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "a".encode(encoding)  # Unlike codecs.lookup, this also refuses codecs such as "base64" and "zip".
    except (LookupError, ValueError):
        raise InputError(f"{ENCODING_FLAG.get()} {encoding!r} is unknown. Try utf-8, cp1252 or gbk.") from None
    return codecs.getincrementaldecoder(encoding)()


def _choose_encoding(path: Path, data: bytes, requested: str | None) -> str:
    """Choose between --data.encoding and the detected encoding, and warn about a choice that may be wrong."""
    detected = detect_encoding(data, default=requested or "utf-8")
    # These three codecs are detected from a byte-order mark. It wins, because one setting covers a whole folder.
    if requested and detected not in ("utf-8-sig", "utf-16", "utf-32"):
        if detected == "utf-8" and not codecs.lookup(requested).name.startswith("utf"):
            log.warning("%s looks like UTF-8, but %s has it read as %s.", path, ENCODING_FLAG.get(), requested)
        return requested
    if detected not in UTF_8 and not requested:
        log.warning(f"Reading %s as %s. If that is wrong, set {ENCODING_FLAG.get()}.", path, detected)
    return detected
