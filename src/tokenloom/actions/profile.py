"""A profile: one vocabulary, with a budget of ids."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.actions.cover import ESCAPE_TOKENS, MAX_VALUE
from tokenloom.actions.geometry import offsets_of
from tokenloom.actions.motion import Integers
from tokenloom.actions.space import MAX_COLUMNS
from tokenloom.core.errors import require

Token = tuple[int, ...]  # The cells that it spells.

MAX_BUDGET = 1 << 20
MAX_CHUNK_CELLS = 1 << 16


@dataclass(frozen=True)
class Profile:
    """Its ids are, in order: the escape's, one for each single cell, the hold, and the learned tokens.

    The hold is `frames` frames of zeros. No token is longer, so the fewest tokens that can finish
    a chunk are always holds, and the grammar can count them.
    """

    name: str
    budget: int
    frames: int
    levels: tuple[int, ...]  # By dimension: how many levels it has, or 0 if it is motion.
    radius: int  # The largest cell that needs no escape.
    learned: tuple[Token, ...] = ()

    def __post_init__(self) -> None:
        """The compiled code checks no bounds, so nothing from a file gets past here unchecked."""
        require(
            0 < self.span <= MAX_CHUNK_CELLS,
            f"A chunk of the profile {self.name!r} has {self.span:,} numbers, and the limit "
            f"is {MAX_CHUNK_CELLS:,}. Shorten the horizon, or give some components another profile.",
        )
        sound = all(1 < len(token) <= self.span and max(map(abs, token)) <= self.radius for token in self.learned)
        sound = sound and self.dims <= MAX_COLUMNS and all(0 <= count <= MAX_VALUE for count in self.levels)
        require(sound and 0 <= self.radius <= MAX_VALUE, f"The profile {self.name!r} is malformed.")
        require(
            self.size <= self.budget <= MAX_BUDGET,
            f"The profile {self.name!r} needs a budget between {self.size} and {MAX_BUDGET:,} tokens, "
            f"not {self.budget}. Change vocab_size.",
        )

    @property
    def dims(self) -> int:
        return len(self.levels)

    @property
    def span(self) -> int:
        return self.frames * self.dims

    @property
    def size(self) -> int:
        """The ids in use."""
        return ESCAPE_TOKENS + 2 * self.radius + 2 + len(self.learned)

    @property
    def fixed(self) -> list[Token]:
        """The tokens before the learned ones. Those of the escape spell nothing."""
        return [*[()] * ESCAPE_TOKENS, *zip(range(-self.radius, self.radius + 1)), (0,) * self.span]


def as_arrays(tokens: Sequence[Token]) -> tuple[Integers, Integers]:
    """Offsets and cells."""
    lengths = np.fromiter(map(len, tokens), np.int64)
    return offsets_of(lengths), np.fromiter(itertools.chain.from_iterable(tokens), np.int64)
