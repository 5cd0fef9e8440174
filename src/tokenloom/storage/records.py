"""JSON on disk: our own records, which carry a version and a checksum, and other tools' files.

Anyone can compute a checksum, so a record is also validated against a schema. A schema is any type that
msgspec takes, such as a `msgspec.Struct` or a dataclass.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenloom.core.errors import DamagedError, InputError
from tokenloom.core.fingerprints import fingerprint
from tokenloom.storage.atomic import write_text
from tokenloom.storage.integrity import confine

T = TypeVar("T")


def write_record(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    """Write JSON that names its format and version, and carries a checksum of itself."""
    record = json.loads(json.dumps({"format": f"tokenloom.{kind}", "version": version, **content}))
    write_text(path, json.dumps({**record, "checksum": fingerprint(record)}, indent=2) + "\n")


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content given to `write_record`. Damage, another format or a newer version is refused."""
    confine(path.parent, [path])
    try:
        record = json.loads(path.read_bytes())
        intact = isinstance(record, dict) and record.pop("checksum", None) == fingerprint(record)
    except (FileNotFoundError, IsADirectoryError):
        raise DamagedError(f"{path} is missing.") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{path} is damaged: it is not valid JSON.") from None
    if not intact:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    if record.pop("format", None) != f"tokenloom.{kind}":
        raise InputError(f"{path} is not a tokenloom {kind}.")
    if (found := record.pop("version", None)) not in range(1, version + 1):
        raise InputError(
            f"{path} has {kind} format {found}, and this tokenloom reads up to {version}. Upgrade tokenloom."
        )
    return record


def parse_record(content: Any, schema: type[T], source: object) -> T:
    """Stored JSON as an instance of `schema`. A missing key or a wrong type is reported as damage to `source`."""
    try:
        return msgspec.convert(content, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DamagedError(f"{source} is damaged: {error!s:.200}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object that has no version and no checksum, such as a Hugging Face config.json."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
