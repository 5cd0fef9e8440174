"""Character encoding detection for data files and settings files. It is one call to chardet."""

import logging
import re
from functools import lru_cache
from pathlib import Path

from tokenloom.core.errors import InputError, require

log = logging.getLogger(__name__)

MAX_SMALL_BYTES = 1_000_000
SAMPLE_BYTES = 1 << 16
UTF_8 = ("utf-8", "utf-8-sig")

# These are the encodings that chardet may choose from. Rarer code pages, such as Mac Roman, cp850 and cp1257, are
# left out because they win on cp1252 text with few accents. Each family is listed by its superset (cp1252 for
# Latin-1, cp932 for Shift-JIS, gb18030 for GBK), because the choice must also decode the bytes after the sample.
_CANDIDATES = (
    *UTF_8,
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp866", "iso8859-2", "iso8859-5", "koi8-r", "koi8-u"),
    *("big5hkscs", "cp932", "cp949", "euc_jis_2004", "gb18030"),
)


def is_plain_ascii(data: bytes) -> bool:
    """Whether `data` is ASCII without NUL bytes, which tells a detector nothing about the rest of a file."""
    return data.isascii() and b"\0" not in data


def detect_encoding(data: bytes, default: str = "utf-8") -> str:
    """Return the name of the Python codec for `data`, which may end in the middle of a character.

    It is `default` if there is nothing to detect, or if chardet takes the data for binary. chardet does so for any
    text that begins like a file signature, such as "BMI,age", so refusing binary data is left to the caller.
    """
    if is_plain_ascii(data):
        return default
    # chardet scores only the beginning of its input, so the sample skips the leading ASCII.
    ascii_bytes = len(data) - len(data.lstrip(bytes(range(1, 128))))
    start = max(0, ascii_bytes // 4 * 4 - 64)  # This keeps some context, and the alignment of UTF-16 and UTF-32.
    return _detect(data[start : start + SAMPLE_BYTES]) or default


def read_small_text(path: Path, what: str) -> str:
    """Read a settings file or a chat template, in any encoding, with `\\n` line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_SMALL_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    require(len(raw) <= MAX_SMALL_BYTES, f"{path} is not a {what}: those have at most {MAX_SMALL_BYTES:,} bytes.")
    encoding = detect_encoding(raw)
    if encoding not in UTF_8:
        log.warning("Reading %s as %s. If that is wrong, save it again as UTF-8.", path, encoding)
    try:
        return re.sub("\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{path}, line {line}: this is not valid {encoding}. Save the file again as UTF-8.") from None


@lru_cache(maxsize=1)  # The JSON readers open one file several times in a row.
def _detect(sample: bytes) -> str | None:
    import chardet  # Loading it and its models takes 0.1 s, which a command that reads only ASCII never pays.

    result = chardet.detect(sample, include_encodings=_CANDIDATES, no_match_encoding="utf-8", compat_names=False)
    # chardet names all Big5 after its Hong Kong variant, whose codec changes punctuation that Windows wrote.
    return "cp950" if result["encoding"] == "big5hkscs" else result["encoding"]
