"""The action tokenizer's vocabulary: its profiles, the ids of each, and the cells that each id stands for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenloom.actions.geometry.paths import Geometry, offsets_of, ragged_range
from tokenloom.actions.kernels.motion import Integers
from tokenloom.actions.kernels.segment import DIGITS, ESCAPE_TOKENS, MAX_VALUE, MINUS, PLUS, Arms, Trie, build_trie
from tokenloom.actions.space import MAX_COLUMNS, ActionSpace, arms_of
from tokenloom.core.errors import require, suggest

Token = tuple[int, ...]  # The cells that a token stands for.

_MAX_BUDGET = 1 << 20
MAX_CHUNK_CELLS = 1 << 16
_MAX_PROFILES = 256
_FEATURE_FRAMES = 4


@dataclass(frozen=True)
class Profile:
    """The vocabulary of one kind of arm, with a budget of ids.

    Its ids are, in order: the escape tokens, one token for each single cell, the hold token, and the learned tokens.
    The hold token is `frames` frames of zeros. No token is longer, so the shortest way to finish a chunk is always
    with hold tokens, and the grammar can count them.
    """

    name: str
    budget: int
    frames: int
    levels: tuple[int, ...]  # For each dimension: its number of levels, or 0 if it is continuous.
    radius: int  # The largest cell that needs no escape.
    learned: tuple[Token, ...] = ()

    def __post_init__(self) -> None:
        """The kernels check no array bounds, so every value that may come from a file is checked here."""
        require(
            0 < self.span <= MAX_CHUNK_CELLS,
            f"A chunk of the profile {self.name!r} has {self.span:,} numbers, and the limit "
            f"is {MAX_CHUNK_CELLS:,}. Shorten the horizon, or give some components another profile.",
        )
        valid = all(1 < len(token) <= self.span and max(map(abs, token)) <= self.radius for token in self.learned)
        valid = valid and self.dims <= MAX_COLUMNS and all(0 <= count <= MAX_VALUE for count in self.levels)
        require(valid and 0 <= self.radius <= MAX_VALUE, f"The profile {self.name!r} is malformed.")
        require(
            self.size <= self.budget <= _MAX_BUDGET,
            f"The profile {self.name!r} needs a budget between {self.size} and {_MAX_BUDGET:,} tokens, "
            f"not {self.budget}. Change vocab_size.",
        )

    @property
    def dims(self) -> int:
        return len(self.levels)

    @property
    def span(self) -> int:
        """The number of cells in a chunk, and so in the longest token."""
        return self.frames * self.dims

    @property
    def size(self) -> int:
        """The number of ids in use."""
        return ESCAPE_TOKENS + 2 * self.radius + 2 + len(self.learned)

    @property
    def affordable_radius(self) -> int:
        """The largest radius that takes at most half of the spare ids. Each size takes two, one for each sign."""
        return (self.budget - ESCAPE_TOKENS - 2) // 4

    @property
    def fixed(self) -> list[Token]:
        """The tokens that come before the learned ones. The escape tokens have no cells."""
        return [*[()] * ESCAPE_TOKENS, *zip(range(-self.radius, self.radius + 1)), (0,) * self.span]


def as_arrays(tokens: Sequence[Token]) -> tuple[Integers, Integers]:
    """Tokens as a ragged batch: their offsets, and all their cells."""
    lengths = np.fromiter(map(len, tokens), np.int64)
    return offsets_of(lengths), np.fromiter(itertools.chain.from_iterable(tokens), np.int64)


@dataclass(frozen=True)
class Vocabulary:
    """The profiles of a codec, with their ids laid end to end."""

    profiles: tuple[Profile, ...]

    def __post_init__(self) -> None:
        require(0 < self.size <= _MAX_BUDGET, f"A codec may have at most {_MAX_BUDGET:,} ids in all.")
        require(len(self.profiles) <= _MAX_PROFILES, f"A codec may have at most {_MAX_PROFILES} profiles.")
        require(len(self.ranges) == len(self.profiles), "Each profile of a codec needs a name of its own.")

    @property
    def size(self) -> int:
        return sum(profile.budget for profile in self.profiles)

    @cached_property
    def ranges(self) -> dict[str, range]:
        firsts = offsets_of([profile.budget for profile in self.profiles]).tolist()
        return {p.name: range(first, first + p.budget) for p, first in zip(self.profiles, firsts, strict=False)}

    @cached_property
    def tables(self) -> tuple[Integers, Integers, Integers, Integers, Integers]:
        """The cells of every id, as the first five fields of `parse.Rules`. An unused id has no cells."""
        tokens: list[Token] = []
        for profile in self.profiles:
            tokens += [*profile.fixed, *profile.learned, *[()] * (profile.budget - profile.size)]
        offsets, values = as_arrays(tokens)
        nonzeros = np.flatnonzero(values)
        sizes = np.diff(offsets_of(np.abs(values))[offsets])
        firsts = np.searchsorted(nonzeros, offsets)
        return offsets, values, firsts, nonzeros - np.repeat(offsets[:-1], np.diff(firsts)), sizes

    @cached_property
    def trie(self) -> Trie:
        return build_trie(self._owners, *self.tables[:2])

    def route(self, geometry: Geometry) -> Arms:
        """Route the geometry's arms to their profiles. Its space need not have been fitted on."""
        names, rows, columns = list(self.ranges), [], []
        for arm in geometry.arms:
            require(arm.profile in names, f"This codec has no profile {arm.profile!r}. {suggest(arm.profile, names)}")
            number = names.index(arm.profile)
            profile, first = self.profiles[number], self.ranges[arm.profile].start
            cells = [cell for c in arm.components for cell in range(len(geometry.grid))[geometry.cells[c.name]]]
            fits = max(arm.slots) < profile.dims and all(
                0 < levels <= profile.levels[slot] if levels else not profile.levels[slot]
                for slot, levels in zip(arm.slots, arm.levels, strict=True)
            )
            require(fits, f"This space does not fit the dimensions of {arm.profile!r}. Refit with it.")
            rows.append((profile.dims, number, first, first + profile.size, profile.span))
            columns.append(np.full(max(p.dims for p in self.profiles), -1))
            columns[-1][list(arm.slots)] = cells
        dims, roots, firsts, stops, spans = np.array(rows).T.copy()
        return Arms(dims, roots, firsts, stops, spans, np.array(columns))

    def features(self) -> np.ndarray:
        """A row of features of about unit size for each id. `ActionCodec.token_features` describes them."""
        offsets, values = self.tables[:2]
        widest = max(p.dims for p in self.profiles)
        lengths = np.diff(offsets)
        require(self.size * widest <= 1 << 23, f"{self.size:,} ids of {widest} dimensions have too many features.")
        owners = self._owners
        dims, spans = np.array([(p.dims, p.span) for p in self.profiles])[owners].T
        token, place = ragged_range(lengths)
        frame, dim = np.divmod(place, dims[token])
        # (ids, frames, dimensions): a token's first frames, then the sum of all its frames, then its last frame.
        motion = np.zeros((self.size, _FEATURE_FRAMES + 2, widest))
        early = frame < _FEATURE_FRAMES
        motion[token[early], frame[early], dim[early]] = values[early]
        np.add.at(motion[:, -2], (token, dim), values)
        last = place >= lengths[token] - dims[token]
        motion[token[last], -1, dim[last]] = values[last]
        kind = np.arange(self.size) - np.array([ids.start for ids in self.ranges.values()])[owners]
        whole_frames = np.minimum(lengths // dims, _FEATURE_FRAMES)
        columns = [
            np.arcsinh(motion).reshape(self.size, -1),
            np.eye(widest)[lengths % dims] * (lengths > 0)[:, None],  # The cells beyond whole frames, one-hot.
            np.log1p(lengths),
            lengths / spans,
            np.eye(_FEATURE_FRAMES + 1)[whole_frames] * (kind >= ESCAPE_TOKENS)[:, None],
            (kind < DIGITS) * (1 + kind / DIGITS),  # The value of an escape's digit.
            (kind == PLUS) * 1.0 - (kind == MINUS),  # An escape's sign.
            np.eye(len(self.profiles))[owners],
        ]
        return np.column_stack(columns).astype(np.float32)

    @cached_property
    def _owners(self) -> Integers:
        """The profile of each id."""
        return np.repeat(np.arange(len(self.profiles)), [profile.budget for profile in self.profiles])


def levels_by_dimension(name: str, spaces: Sequence[ActionSpace]) -> tuple[int, ...]:
    """For each dimension of a profile that these spaces use: its most levels, or 0 if it is continuous."""
    seen: dict[int, int] = {}
    for arm in (arm for space in spaces for arm in arms_of(space) if arm.profile == name):
        for slot, levels in zip(arm.slots, arm.levels, strict=True):
            require(
                bool(seen.setdefault(slot, levels)) == bool(levels),
                f"Dimension {slot} of the profile {name!r} is a level in one place and motion in another. "
                "Give one of them another slot or profile.",
            )
            seen[slot] = max(seen[slot], levels)
    return tuple(seen.get(slot, 0) for slot in range(max(seen) + 1))
