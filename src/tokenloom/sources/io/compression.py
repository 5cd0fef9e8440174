"""Recognize and decompress gzip, zstd, xz and bzip2, without an external program."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

_COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd begins with a skippable frame.
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
}


def compression_of(file: io.BufferedReader) -> str | None:
    """The compression of an open file, by its first bytes and whatever its name."""
    head = file.peek(16)
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _COMPRESSION_SUFFIXES


def uncompressed_name(path: Path) -> str:
    """The name in lower case, such as `poems.csv` for `Poems.CSV.gz`."""
    return (path.stem if is_compressed(path) else path.name).lower()


def decompress(file: IO[bytes], compression: str, block_bytes: int) -> Iterator[bytes]:
    """Yield the content of every frame or stream of the file, in blocks that are full but for the last."""
    import bz2
    import lzma

    from xopen import xopen  # It imports every compression library, which other files do not need.

    if compression in ("xz", "bzip2"):
        yield from _read_streams(
            file, lzma.LZMADecompressor if compression == "xz" else bz2.BZ2Decompressor, block_bytes
        )
        return
    # xopen allows zstd its largest window, of 2 GiB, which `zstd --long=31` needs.
    with xopen(file, "rb", threads=0, format="gz" if compression == "gzip" else "zst") as content:
        yield from iter(partial(content.read, block_bytes), b"")


def _read_streams(file: IO[bytes], make_decompressor: Callable[[], Any], block_bytes: int) -> Iterator[bytes]:
    """`lzma.open` and `bz2.open` take a later stream that is damaged for the end of the file, and say nothing."""
    block, data = bytearray(), b""
    while data or (data := file.read(io.DEFAULT_BUFFER_SIZE)):
        if not (data := data.lstrip(b"\0")):  # Streams may be padded with zeros.
            continue
        stream = make_decompressor()
        while not stream.eof:
            if stream.needs_input and not (data := data or file.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("The file ends in the middle of a stream")
            block += stream.decompress(data, block_bytes - len(block))
            data = b""
            if len(block) == block_bytes:
                yield bytes(block)
                block.clear()
        data = stream.unused_data
    if block:
        yield bytes(block)
