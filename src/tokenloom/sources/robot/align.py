"""Make the episodes of a data set agree: align their columns by key and by name, and note what still differs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.core.errors import require
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.keys import Column, Selection
from tokenloom.sources.robot.loading import Episode

Names = tuple[str, ...] | None

_RATE_TOLERANCE = 0.05  # Rates that are estimated from timestamps differ by a few percent.


def align_episode(episode: Episode, action_names: Sequence[str] | None, state_names: Sequence[str] | None) -> Episode:
    """Reorder the columns that have these names in another order. If there are none, return `episode` itself."""
    if action_names and (order := _permutation(episode.action_names, action_names)):
        actions = episode.actions[:, order]
        episode = replace(episode, actions=actions, action_names=tuple(action_names), is_corrected=True)
    if state_names and episode.states is not None and (order := _permutation(episode.state_names, state_names)):
        episode = replace(episode, states=episode.states[:, order], state_names=tuple(state_names), is_corrected=True)
    return episode


def align_keys(name: str, chosen: Selection, first_name: str, first: Selection) -> Iterator[list[Column]]:
    """Yield the action columns, then the state columns, in the first episode's order. A mismatch is refused."""
    for flag, columns, expected in zip(("--data.actions", "--data.states"), chosen, first, strict=True):
        positions = {(keys.normalize_key(key), index): position for position, (key, index) in enumerate(expected)}
        same = {(keys.normalize_key(key), index) for key, index in columns} == positions.keys()
        # One array of the same width may have another key, such as "actions" for "action".
        renamed = len(dict(columns)) == len(dict(expected)) == 1 and len(columns) == len(expected)
        require(
            same or renamed,
            f"{name} has {keys.describe(columns)}, but {first_name} has {keys.describe(expected)}. "
            f"Read them apart, or choose columns that both have with {flag}.",
        )
        if same:
            columns = sorted(columns, key=lambda column: positions[keys.normalize_key(column[0]), column[1]])
        yield columns


class Pool:
    """The column names and frame rates of the episodes so far, each with the first episode that had it."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._names: dict[str, dict[Names, str]] = {"action": {}, "state": {}}
        self._rates: dict[float, str] = {}

    def lead_with(self, episode: Episode) -> None:
        """Take the order of the columns from an episode that may come later."""
        self._names = {"action": {episode.action_names: episode.name}, "state": {episode.state_names: episode.name}}

    def add(self, episode: Episode) -> Episode:
        """Return the episode with its columns in the order of the earlier ones."""
        self._check_rate(episode)
        action_names = self._match_names("action", episode.action_names, episode.name)
        state_names = self._match_names("state", episode.state_names, episode.name)
        return align_episode(episode, action_names, state_names)

    def _match_names(self, kind: str, names: Names, episode: str) -> Names:
        """Return the earlier names that are these in any order, or else these."""
        seen = self._names[kind]
        known = next((each for each in seen if _sorted(each) == _sorted(names)), names)
        seen.setdefault(known, episode)
        first = next(iter(seen))
        is_reordered = _permutation(names, known) is not None
        if is_reordered:
            self._notes.warn(
                f"episode(s) store the {kind} columns in the order {_listed(names)}. "
                f"They are aligned by name to {_listed(known)}, which is the order of the policy's columns."
            )
        if _normalized(known if is_reordered else names) != _normalized(first):
            self._notes.warn(
                f"episode(s) have the {kind} columns {_listed(names)}, but {seen[first]} has {_listed(first)}. "
                "They are joined by position. If they are different robots, give each its own entry in data.mix."
            )
        return known

    def _check_rate(self, episode: Episode) -> None:
        if episode.fps is None:
            return
        similar = (rate for rate in self._rates if math.isclose(rate, episode.fps, rel_tol=_RATE_TOLERANCE))
        rate = next(similar, episode.fps)
        self._rates.setdefault(rate, episode.name)
        first = next(iter(self._rates))
        if rate != first:
            self._notes.warn(
                f"episode(s), such as {self._rates[rate]}, are recorded at {rate:g} fps, but {self._rates[first]} "
                f"at {first:g} fps. Frames are not resampled, so the same motion has two speeds. "
                "Resample them, or give each rate its own entry in data.mix."
            )


def _permutation(names: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int] | None:
    """The position in `names` of each wanted name, if they are the same unique names in another order."""
    own, other = _normalized(names), _normalized(wanted)
    if own == other or sorted(own) != sorted(other) or len(set(own)) < len(own):
        return None
    return [own.index(name) for name in other]


def _normalized(names: Sequence[str] | None) -> list[str]:
    return [keys.normalize_key(name) for name in names or ()]


def _sorted(names: Names) -> list[str]:
    return sorted(_normalized(names))


def _listed(names: Names) -> str:
    return f"({', '.join(names or ['unnamed'])})"
