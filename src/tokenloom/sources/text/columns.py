"""Which field of a record holds its text."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError

USUAL_NAMES = frozenset({"text", "content", "body", "document"})
# Numbers, dates, hashes and links can outweigh short texts, and are never what is meant.
_IDENTIFIER = re.compile(r"\s*(?:(?=\D*\d)[!-~]+|https?://\S+|[-+\d\s:./,TZ]+)\s*", re.ASCII)


def fold(name: str) -> str:
    """The form in which names are compared: letter case, spaces, `_` and `-` make no difference."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def is_turn(value: object) -> bool:
    """Whether `value` is one message of a conversation."""
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def as_text(value: object) -> str | None:
    """A string itself, a list of strings joined by newlines, "" for null; None for anything else."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return "" if value is None else value if isinstance(value, str) else None


def fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every field by its dotted name, each object before the fields inside it."""
    for key, value in record.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from fields(value, f"{prefix}{key}.")


def look_up(record: dict[str, Any], column: str) -> Any:
    """The value of a column, matched exactly or else loosely. Raises `KeyError` if it is absent."""
    if column in record:
        return record[column]
    nested = dict(fields(record))
    return nested[column] if column in nested else {fold(k): v for k, v in nested.items()}[fold(column)]


def choose_column(path: Path, sample: Iterable[dict[str, Any]], known: Iterable[str] = ()) -> str:
    """The column that obviously holds the text; otherwise an error that lists the candidates.

    `known` are the choices for earlier files. They win, so that all shards of a data set agree.
    """
    sizes: Counter[str] = Counter()
    examples: dict[str, str] = {}
    lists: dict[str, bool] = {}  # columns that hold lists of objects, and whether those are chat turns
    for record in sample:
        if is_turn(record):
            raise InputError(f"{path} holds chat records. To read each message, set --data.column.")
        for name, value in fields(record):
            text = as_text(value) or ""
            if not isinstance(value, dict):
                sizes[name] += 0 if len(text) < 500 and _IDENTIFIER.fullmatch(text) else len(text)
            if text:
                examples.setdefault(name, text[:40])
            elif isinstance(value, list) and value and isinstance(value[0], dict):
                lists[name] = is_turn(value[0])

    usual = [name for name in sizes if fold(name) in USUAL_NAMES]
    candidates = usual or [name for name in known if name in examples] or ([] if lists else list(examples))
    if len({fold(name) for name in candidates}) == 1:
        return candidates[0]
    best = max(candidates, key=sizes.__getitem__, default=None)
    if best is not None and sizes[best] > 2 / 3 * sum(sizes[name] for name in candidates):
        return best

    problem = "it is not clear which column holds the text." if examples else "no column holds text."
    if lists:
        kind = "chat records" if any(lists.values()) else "nested records"
        problem = f"{next(iter(lists))!r} holds {kind} (lists of objects), not plain text."
    ranked = sorted(examples, key=lambda name: -sizes[name])[:12]
    choices = "".join(f"\n  {name}: {examples[name]!r}" for name in ranked)
    advice = f", or choose a column with --data.column:{choices}" if choices else "."
    raise InputError(f'{path}: {problem} Give each record a "text" field{advice}')
