"""The profiles of a codec side by side: which ids each has, and what each id spells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenloom.actions.cover import DIGITS, ESCAPE_TOKENS, MINUS, PLUS, Arms, Trie, build_trie
from tokenloom.actions.geometry import Geometry, offsets_of, ragged_range
from tokenloom.actions.motion import Integers
from tokenloom.actions.profile import MAX_BUDGET, Profile, Token, as_arrays
from tokenloom.actions.space import ActionSpace, Arm, arms_of
from tokenloom.core.errors import require, suggest

_FEATURE_FRAMES = 4
_MAX_PROFILES = 256


@dataclass(frozen=True)
class Vocabulary:
    profiles: tuple[Profile, ...]

    def __post_init__(self) -> None:
        require(0 < self.size <= MAX_BUDGET, f"A codec may have at most {MAX_BUDGET:,} ids in all.")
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
        """What every id spells, as `parse.Rules` has it. One that is not in use spells nothing."""
        tokens: list[Token] = []
        for profile in self.profiles:
            tokens += [*profile.fixed, *profile.learned, *[()] * (profile.budget - profile.size)]
        offsets, values = as_arrays(tokens)
        marks, sizes = np.flatnonzero(values), np.diff(offsets_of(np.abs(values))[offsets])
        mark_offsets = np.searchsorted(marks, offsets)
        return offsets, values, mark_offsets, marks - np.repeat(offsets[:-1], np.diff(mark_offsets)), sizes

    @cached_property
    def trie(self) -> Trie:
        return build_trie(self._owners, *self.tables[:2])

    def deal(self, arms: Sequence[Arm], geometry: Geometry) -> Arms:
        """Route the arms of a space to their profiles. The space need not have been fitted on."""
        names, rows, columns = list(self.ranges), [], []
        for arm in arms:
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
        """A row of numbers near 1 in size for each id. `ActionCodec.token_features` lists them."""
        offsets, values = self.tables[:2]
        widest, lengths = max(p.dims for p in self.profiles), np.diff(offsets)
        require(self.size * widest <= 1 << 23, f"{self.size:,} ids of {widest} dimensions have too many features.")
        owners = self._owners
        dims, spans = np.array([(p.dims, p.span) for p in self.profiles])[owners].T
        token, place = ragged_range(lengths)
        frame, dim = np.divmod(place, dims[token])
        motion, early = np.zeros((self.size, _FEATURE_FRAMES + 2, widest)), frame < _FEATURE_FRAMES
        motion[token[early], frame[early], dim[early]] = values[early]
        np.add.at(motion[:, -2], (token, dim), values)
        last = place >= lengths[token] - dims[token]
        motion[token[last], -1, dim[last]] = values[last]
        kind = np.arange(self.size) - np.array([ids.start for ids in self.ranges.values()])[owners]
        columns = [
            np.arcsinh(motion).reshape(self.size, -1),
            np.eye(widest)[lengths % dims] * (lengths > 0)[:, None],
            np.log1p(lengths),
            lengths / spans,
            np.eye(_FEATURE_FRAMES + 1)[np.minimum(lengths // dims, _FEATURE_FRAMES)]
            * (kind >= ESCAPE_TOKENS)[:, None],
            (kind < DIGITS) * (1 + kind / DIGITS),
            (kind == PLUS) * 1.0 - (kind == MINUS),
            np.eye(len(self.profiles))[owners],
        ]
        return np.column_stack(columns).astype(np.float32)

    @cached_property
    def _owners(self) -> Integers:
        """The profile of each id."""
        return np.repeat(np.arange(len(self.profiles)), [profile.budget for profile in self.profiles])


def levels_by_dimension(name: str, spaces: Sequence[ActionSpace]) -> tuple[int, ...]:
    """For each dimension that these spaces use of a profile: its most levels, or 0 if it is motion."""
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
