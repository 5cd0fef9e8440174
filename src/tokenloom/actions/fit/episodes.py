"""The input of a fit: arrays, records (dicts of fields) and `Episode`s, as one stream of validated episodes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom.actions.coder import FittedSpace
from tokenloom.actions.geometry.paths import Boundary
from tokenloom.actions.inputs import as_array, as_boundary, as_chunk, boundary_at_rest, depth, require_bool
from tokenloom.actions.space import ActionSpace, Space, check_space, find_space
from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.robot.episodes import Episode, read_episodes

# `tokenloom.actions` exports `Episode` and `read_episodes`, and its lazy loader can name only its own modules.
__all__ = ["CheckedEpisode", "Episode", "checked_episodes", "read_episodes"]

_BOUNDARY_FIELDS = ("current_state", "previous_first_order")
_FIELDS = ("actions", "action_space", "fps", *_BOUNDARY_FIELDS, "lengths")


@dataclass(frozen=True)
class CheckedEpisode:
    """One episode. Its boundary has one row."""

    name: str
    space: ActionSpace
    fps: float | None
    actions: np.ndarray
    boundary: Boundary
    bootstrap: Mapping[str, int] = field(default_factory=dict)
    """With `bootstrap_context`: for each profile, how many first frames supply its boundary and are not encoded."""


def checked_episodes(
    data: Any, space: Space, shared: dict[str, Any], bootstrap: bool, known: Sequence[FittedSpace] = ()
) -> Iterator[CheckedEpisode]:
    """Read `data` once. `space` and `shared` are the fields that were given as arguments, for all records.

    `known` are the spaces of an existing codec, which a record may name and take its frame rate from.
    """
    require_bool("bootstrap_context", bootstrap)
    if space is not None:
        require("action_space" not in shared, "The space is given twice, as space and as action_space.")
        shared = shared | {"action_space": space}
    rates = {fitted.space: fitted.fps for fitted in known}
    resolve = functools.lru_cache(64)(functools.partial(find_space, list(rates)))
    shared = {key: value for key, value in shared.items() if value is not None}
    alone = isinstance(data, Mapping | Episode) or hasattr(data, "ndim") or _is_nested_list(data)
    require(
        alone or (isinstance(data, Iterable) and not isinstance(data, str)),
        "The data must be an array, a record, or an iterable of them. For files, pass read_episodes(path).",
    )
    number = 0
    for item in [data] if alone else data:
        name = item.name if isinstance(item, Episode) else f"Episode {number}"
        try:
            fields = _fields(item, shared, bootstrap, resolve)
            own_space = fields["action_space"]
            fps = fields.get("fps")
            episodes = _unpadded(fields)
            require(fps is None or 0 < (fps := float(as_array(fps, "fps").item())) < np.inf, "fps must be above 0.")
            given = {key: fields[key] for key in _BOUNDARY_FIELDS if key in fields}
            taken = _bootstrap_frames(own_space, "current_state" in given) if bootstrap else {}
            # The zeros stand in for what each episode's own frames will supply.
            values = (boundary_at_rest(own_space, np.zeros(own_space.width)) if bootstrap else {}) | given
            boundary = as_boundary(own_space, len(episodes), *map(values.get, _BOUNDARY_FIELDS))
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        for row, episode in enumerate(episodes):
            name = name if isinstance(item, Episode) else f"Episode {number}"
            actions, number = as_chunk(episode, own_space.width, name), number + 1
            most = max(taken.values(), default=0)
            fewest = "three" if most == 2 else "two"
            require(len(actions) > most, f"{name} needs {fewest} frames or more, for bootstrap_context.")
            own = {key: rows[row : row + 1] for key, rows in boundary.items()}
            if "current_state" in own and "current_state" not in given:
                own["current_state"] = np.array(actions[:1], np.float64)
            yield CheckedEpisode(name, own_space, fps or rates.get(own_space), actions, own, taken)
    require(number, "There is no data: no episode was given.")


def _bootstrap_frames(space: ActionSpace, has_state: bool) -> dict[str, int]:
    """The frames that each profile needs for its boundary: two in second order, one for an anchor, or else none."""
    frames: dict[str, int] = {}
    for c in space.components:
        needs_anchor = c.mode == "absolute" and c.kind != "level" and not has_state
        frames[c.profile] = max(frames.get(c.profile, 0), 2 if c.order == 2 else int(needs_anchor))
    return frames


def _is_nested_list(data: Any) -> bool:
    """Whether this is one episode as lists of numbers, rather than a list of episodes."""
    return isinstance(data, list | tuple) and depth(data) == 2 and depth(data[0]) == 1


def _fields(
    item: Any, shared: Mapping[str, Any], bootstrap: bool, resolve: Callable[[Any], ActionSpace]
) -> dict[str, Any]:
    """The fields of one item of the data, merged with the shared ones, and with its space resolved."""
    own = item if isinstance(item, Mapping) else {"actions": item.actions if isinstance(item, Episode) else item}
    own = {key: value for key, value in own.items() if value is not None}
    fields = {**own, **shared}
    for key in fields:
        if key not in _FIELDS:
            raise InputError(f"There is no field {key!r}. {suggest(str(key), _FIELDS)}")
        require(key not in own or key not in shared, f"{key} is given twice: in the record, and as an argument.")
    require("actions" in fields, "The record has no actions.")
    check_space(fields.get("action_space"))  # First, as the cache of `resolve` cannot hash a dict.
    space = fields["action_space"] = resolve(fields.get("action_space"))
    if bootstrap:
        require("previous_first_order" not in fields, "bootstrap_context excludes previous_first_order.")
        require(space.needs_state or "current_state" not in fields, f"The space {space.name!r} takes no current_state.")
    if isinstance(item, Episode):  # A recording begins at rest, where its first action puts it.
        as_chunk(item.actions, space.width, "It")
        fields = {"fps": item.fps, **boundary_at_rest(space, item.actions[0]), **fields}
    return fields


def _unpadded(fields: Mapping[str, Any]) -> list[Any]:
    """The episodes of a record, each cut to its `lengths` entry if the batch is padded."""
    actions = fields["actions"]
    actions = as_array(actions, "actions") if hasattr(actions, "ndim") else actions
    episodes = list(actions) if depth(actions) == 3 else [actions]
    if "lengths" not in fields:
        return episodes
    require(all(map(depth, episodes)), "actions must be an array of frames, not one value.")
    lengths = as_array(fields["lengths"], "lengths").reshape(-1)
    valid = lengths.dtype.kind in "iu" and len(lengths) == len(episodes)
    require(valid, f"lengths must hold one integer for each of the {len(episodes)} episodes.")
    for length, episode in zip(lengths, episodes, strict=True):
        require(0 <= length <= len(episode), f"lengths holds {length}, for an episode of {len(episode)} frames.")
    return [episode[:length] for length, episode in zip(lengths, episodes, strict=True)]
