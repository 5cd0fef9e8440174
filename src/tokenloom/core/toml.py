"""Read and write settings files in TOML. Syntax errors come with advice on the common mistakes."""

import logging
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from tokenloom.core.charset import UTF_8, detect_encoding
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import BACKSLASHES, from_dict, to_dict

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_FILE_BYTES = 1_000_000
# Each pattern is searched for in the line that failed to parse. The first match gives the advice.
_COMMON_MISTAKES = {
    "[“”„‘’«»]": "Replace the curly quotes with straight ones.",
    r'".*\\': BACKSLASHES,
    r"=\s*[-+]?\d+,\d|\d,0\d": "Write numbers with a decimal point, and no thousands separator.",
    r"=\s*(True|False|TRUE|FALSE)": "Write true and false in lower case.",
    r"[^\S \t]": "Replace the non-breaking space with a plain one.",
    r"=\s*[\d.]+[kKmMbB]\b": 'Put a count such as "20k" in quotes.',
    r"=\s*[^\W\d]": "Put text in quotes.",
}
# tomllib's memory grows with the square of the number of parts in a dotted key, so 100 parts are refused.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){100}""")


def parse_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file in any encoding. A syntax error is an `InputError` that suggests the likely fix."""
    text = re.sub("\r\n?", "\n", _read_text(path))
    require(not _LONG_KEY.search(text), f"{path} has a key that is nested too deeply.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        advice = next((f" {fix}" for mistake, fix in _COMMON_MISTAKES.items() if re.search(mistake, line[:1000])), "")
        raise InputError(f"{path} is not valid TOML: {error}.{advice}") from None


def read_toml(cls: type[T], path: Path) -> T:
    """Build the dataclass `cls` from a TOML file."""
    table = parse_toml(path)
    try:
        return from_dict(cls, table)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def to_toml(settings: Any) -> str:
    """Serialize a settings dataclass to the TOML text that `read_toml` reads back."""
    return tomli_w.dumps(to_dict(settings))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    require(len(raw) <= MAX_FILE_BYTES, f"{path} is not a settings file: those have at most {MAX_FILE_BYTES:,} bytes.")
    encoding = detect_encoding(raw)
    if encoding not in UTF_8:
        logger.warning("Reading %s as %s. If that is wrong, save it again as UTF-8.", path, encoding)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{path}, line {line}: this is not valid {encoding}. Save the file again as UTF-8.") from None
