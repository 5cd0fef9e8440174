"""Settings files in TOML, with advice on the usual slips."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import BACKSLASHES, from_dict, to_dict

T = TypeVar("T")

MAX_FILE_BYTES = 1_000_000
# What editors and habits put into a line that TOML then refuses.
_SLIPS = {
    "[“”„‘’«»]": "Replace the curly quotes with straight ones.",
    r'".*\\': BACKSLASHES,
    r"=\s*[-+]?\d+,\d|\d,0\d": "Write numbers with a decimal point, and no thousands separator.",
    r"=\s*(True|False|TRUE|FALSE)": "Write true and false in lower case.",
    r"[^\S \t]": "Replace the non-breaking space with a plain one.",
    r"=\s*[^\W\d]": "Put text in quotes.",
}
# tomllib takes memory by the square of a key's length.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){100}""")


def parse_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file in UTF-8, 16 or 32. Only its comments may be in a legacy encoding: values are not guessed."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    require(len(raw) <= MAX_FILE_BYTES, f"{path} is not a settings file: those have at most {MAX_FILE_BYTES:,} bytes.")
    text = re.sub("\r\n?", "\n", raw.decode(json.detect_encoding(raw), "replace"))
    require(not _LONG_KEY.search(text), f"{path} has a key that is nested too deeply.")
    legacy = f"{path} is not UTF-8 text. Save it again as UTF-8."
    try:
        table = tomllib.loads(text)
        garbled = "\ufffd" in repr(table) and "\ufffd".encode() not in raw
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        require("\ufffd" not in line.partition("#")[0], legacy)
        advice = next((f" {advice}" for slip, advice in _SLIPS.items() if re.search(slip, line[:1000])), "")
        raise InputError(f"{path} is not valid TOML: {error}.{advice}") from None
    require(not garbled, legacy)
    return table


def read_toml(cls: type[T], path: Path) -> T:
    """Build the dataclass `cls` from a TOML file."""
    table = parse_toml(path)
    try:
        return from_dict(cls, table)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def to_toml(settings: Any) -> str:
    """The text that `read_toml` reads back as `settings`."""
    return tomli_w.dumps(to_dict(settings))
