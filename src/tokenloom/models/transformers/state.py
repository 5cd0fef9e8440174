"""Decoding with the caches of transformers, whose kind depends on the architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Row:
    """What the model has read of one sequence."""

    ids: Tensor | None = None
    """(1, T)"""
    cache: Any = None
    """Without one, the ids are read again."""


@dataclass
class RowCaches:
    """A cache for each row, since the layouts of caches differ too much to pad, join and part them in one way."""

    rows: list[Row]

    def select(self, rows: Sequence[int]) -> "RowCaches":
        return RowCaches([self.rows[row] for row in rows])

    def put(self, row: int, other: "RowCaches") -> None:
        self.rows[row] = other.rows[0]


def cache_of(outputs: Any) -> Any:
    return next((cache for name in CACHE_NAMES if (cache := getattr(outputs, name, None)) is not None), None)
