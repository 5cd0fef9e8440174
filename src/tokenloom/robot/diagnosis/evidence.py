"""What the checks of a diagnosis share: a sample of the episodes, and the form of a correction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.space import ActionSpace, Component, per_column
from tokenloom.sources.robot.episodes import Episode

_SAMPLE_NUMBERS = 1 << 21
_MIN_SAMPLED_EPISODES = 8
_MAX_NAMED_COLUMNS = 8


class Evidence:
    """Evenly spread episodes, joined into one array of actions and one of states."""

    def __init__(self, episodes: Sequence[Episode], fps: float | None) -> None:
        first = episodes[0]
        self.episodes, self.fps = episodes, fps
        self.width = first.actions.shape[1]
        state_width = 0 if first.states is None else first.states.shape[1]
        self.action_names = first.action_names or ("",) * self.width
        self.state_names = first.state_names or ("",) * state_width

        budget = _SAMPLE_NUMBERS // (self.width + state_width)
        longest = max(2, budget // min(len(episodes), _MIN_SAMPLED_EPISODES))
        frames = sum(min(len(episode.actions), longest) for episode in episodes)
        sample = episodes[:: 1 + frames // (budget + 1)]
        lengths = [min(len(episode.actions), longest) for episode in sample]
        self.actions = np.concatenate([episode.actions[:longest] for episode in sample])
        self.states = np.empty((len(self.actions), 0))
        if state_width:
            self.states = np.concatenate([np.asarray(episode.states)[:longest] for episode in sample])
        self.firsts = np.cumsum([0, *lengths[:-1]])
        """The row at which each sampled episode begins."""
        self._remaining = np.concatenate([np.arange(length)[::-1] for length in lengths])

    def rows(self, followed_by: int = 1) -> NDArray[np.intp]:
        """The rows after which their episode has at least this many more."""
        return np.flatnonzero(self._remaining >= followed_by)

    @cached_property
    def steps(self) -> Floats:
        """The change of the action from each of `rows()` to the next."""
        return self.actions[self.rows() + 1] - self.actions[self.rows()]

    @cached_property
    def despiked(self) -> Floats:
        return clip_spikes(self.actions)

    @cached_property
    def largest_spread(self) -> float:
        """The largest standard deviation of an action column that has more than two values."""
        return max((column.std() for column in self.despiked.T if len(np.unique(column)) > 2), default=0.0)

    def label(self, columns: Sequence[int]) -> str:
        """Such as "column 6 (gripper)" or "columns 0-2"."""
        is_range = len(columns) > 2 and list(columns) == list(range(columns[0], columns[-1] + 1))
        numbers = f"{columns[0]}-{columns[-1]}" if is_range else ", ".join(map(str, columns))
        names = [self.action_names[column] for column in columns]
        if len(names) > _MAX_NAMED_COLUMNS:
            names = [names[0], "...", names[-1]]
        return f"column{'s' * (len(columns) > 1)} {numbers}" + (f" ({', '.join(names)})" if all(names) else "")


@dataclass(frozen=True)
class Correction:
    finding: str
    component: Component
    """It takes its columns from the components that had them."""


def clip_spikes(values: Floats) -> Floats:
    """Clip each column at three times its usual distance from its median, so that no glitch decides a statistic."""
    clipped = values.copy()
    for column in clipped.T:
        middle = np.median(column)
        reach = 3 * usual_size(column - middle)
        column.clip(middle - reach, middle + reach, out=column)
    return clipped


def usual_size(values: Floats) -> float:
    """The 98th percentile of the magnitudes that are not zero."""
    sizes = np.abs(values[values != 0])
    return float(np.quantile(sizes, 0.98, method="lower")) if len(sizes) else 0.0


def rounded(value: float) -> float:
    """Two significant digits, which is enough for a tolerance."""
    return float(f"{value:.2g}")


def owner(space: ActionSpace, column: int) -> Component | None:
    """The component that has this column, or None if the space ignores it."""
    return next((component for component in space.components if column in component.columns), None)


def is_plain(component: Component) -> bool:
    """Whether it is from `ActionSpace.vector`, whose tolerances say nothing of units."""
    return component.name == "vector"


def part_of(component: Component, columns: Sequence[int]) -> Component:
    """The component with only some of its columns. What remains of a rotation is plain numbers."""
    if tuple(columns) == component.columns:
        return component
    changes: dict[str, Any] = {"columns": tuple(columns)}
    for name in ("tolerance", "scale"):
        if isinstance(getattr(component, name), tuple):
            changes[name] = tuple(per_column(component, name)[component.columns.index(column)] for column in columns)
    if component.kind == "rotation":
        changes |= {"kind": "linear", "format": None, "axes": None}
    return replace(component, **changes)


def successor(old: Component, name: str, columns: Sequence[int], **settings: Any) -> Component:
    """A new component in the same stream of tokens as `old`. It keeps the old name if it has the same columns."""
    if tuple(columns) == old.columns and not is_plain(old):
        name, settings = old.name, settings | {"slot": old.slot}
    if settings.get("kind") != "level":
        settings["order"] = old.order
    return Component(name, tuple(columns), profile=old.profile, arm=old.arm, **settings)
