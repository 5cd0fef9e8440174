"""Find the column that holds the text of a record, when --data.column names it loosely or not at all."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError
from tokenloom.sources.io.fields import is_message, is_null, normalize_name, walk_fields

TEXT_COLUMNS = frozenset({"text", "content", "body", "document"})
# Numbers, dates, hashes and URLs can be longer than a short text, so they do not count toward a column's size.
_IDENTIFIER = re.compile(r"\s*(?:(?=\D*\d)[!-~]+|https?://\S+|[-+\d\s:./,TZ]+)\s*", re.ASCII)


def as_text(value: object) -> str | None:
    """Return a string as it is, a list of strings joined by newlines, "" for null and NaN, and else None."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if is_null(value):
        return ""
    return value if isinstance(value, str) else None


def get_column(record: dict[str, Any], column: str) -> Any:
    """Return the value of a column, by its exact name or else its normalized one. Raises `KeyError` if absent."""
    if column in record:
        return record[column]
    nested = dict(walk_fields(record))
    if column in nested:
        return nested[column]
    return {normalize_name(name): value for name, value in nested.items()}[normalize_name(column)]


def choose_column(path: Path, sample: Iterable[dict[str, Any]], earlier: Iterable[str] = ()) -> str:
    """Return the column that clearly holds the text, or raise an error that lists the candidates.

    `earlier` are the columns chosen for earlier files. They are preferred, so that all shards of a data set agree.
    """
    sizes: Counter[str] = Counter()
    examples: dict[str, str] = {}
    object_lists: dict[str, bool] = {}  # For each column of lists of objects, whether they are chat messages.
    for record in sample:
        if is_message(record):
            raise InputError(f"{path} holds chat records. To read each message, set --data.column.")
        if record.keys() == {"columns", "index", "data"}:
            raise InputError(f"{path} is a table as pandas writes it with orient='split'. Use orient='records'.")
        for name, value in walk_fields(record):
            text = as_text(value) or ""
            if not isinstance(value, dict):
                sizes[name] += 0 if len(text) < 500 and _IDENTIFIER.fullmatch(text) else len(text)
            if text:
                examples.setdefault(name, text[:40])
            elif isinstance(value, list) and value and isinstance(value[0], dict):
                object_lists[name] = is_message(value[0])

    standard = [name for name in sizes if normalize_name(name) in TEXT_COLUMNS]
    candidates = standard or [name for name in earlier if name in examples]
    if not candidates and not object_lists:
        candidates = list(examples)
    if len({normalize_name(name) for name in candidates}) == 1:
        return candidates[0]
    best = max(candidates, key=sizes.__getitem__, default=None)
    if best is not None and sizes[best] > 2 / 3 * sum(sizes[name] for name in candidates):
        return best

    problem = "it is not clear which column holds the text." if examples else "no column holds text."
    if object_lists:
        kind = "chat records" if any(object_lists.values()) else "nested records"
        problem = f"{next(iter(object_lists))!r} holds {kind} (lists of objects), not plain text."
    ranked = sorted(examples, key=lambda name: -sizes[name])[:12]
    choices = "".join(f"\n  {name}: {examples[name]!r}" for name in ranked)
    advice = f", or choose a column with --data.column:{choices}" if choices else "."
    raise InputError(f'{path}: {problem} Give each record a "text" field{advice}')
