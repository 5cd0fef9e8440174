"""Read and write settings files in TOML. Syntax errors come with advice on the common mistakes."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from tokenloom.core.charset import read_small_text
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import BACKSLASHES, from_dict, to_dict

T = TypeVar("T")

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
    text = read_small_text(path, "settings file")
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
