"""Whatever `fit` is given, as a stream of checked episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.actions.inputs import Context, as_array, as_chunk, as_context, depth
from tokenloom.actions.space import ActionSpace, check_space
from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.robot.episodes import Episode, read_episodes

__all__ = ["Episode", "Record", "read_episodes", "read_records"]

FIELDS = ("actions", "action_space", "fps", "current_state", "previous_first_order", "lengths")


@dataclass(frozen=True)
class Record:
    """One episode. Its context has one row, or is None where the first two frames are to give it."""

    name: str
    space: ActionSpace
    fps: float | None
    actions: np.ndarray
    context: Context | None


def read_records(
    data: Any, shared: Mapping[str, Any], bootstrap: bool, find_space: Callable[[Any], ActionSpace]
) -> Iterator[Record]:
    """Read `data` once. `shared` holds the fields that were given as arguments, or None for each that was not."""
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
            fields = _fields(item, shared, bootstrap, find_space)
            space, fps, episodes = fields["action_space"], fields.get("fps"), _episodes(fields)
            require(fps is None or 0 < (fps := float(as_array(fps, "fps").item())) < np.inf, "fps must be above 0.")
            context = None
            if not bootstrap:
                context = as_context(space, len(episodes), *map(fields.get, ("current_state", "previous_first_order")))
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        for row, episode in enumerate(episodes):
            name = name if isinstance(item, Episode) else f"Episode {number}"
            actions, number = as_chunk(episode, space.width, name), number + 1
            require(len(actions) > 2 * bootstrap, f"{name} needs three frames or more, for bootstrap_context.")
            own = None if context is None else {key: rows[row : row + 1] for key, rows in context.items()}
            yield Record(name, space, fps, actions, own)
    require(number, "There is no data: no episode was given.")


def _is_nested_list(data: Any) -> bool:
    """One episode as lists of numbers, rather than a list of episodes."""
    return isinstance(data, list | tuple) and depth(data) == 2 and depth(data[0]) == 1


def _fields(
    item: Any, shared: Mapping[str, Any], bootstrap: bool, find_space: Callable[[Any], ActionSpace]
) -> dict[str, Any]:
    own = item if isinstance(item, Mapping) else {"actions": item.actions if isinstance(item, Episode) else item}
    own = {key: value for key, value in own.items() if value is not None}
    fields = {**own, **shared}
    for key in fields:
        if key not in FIELDS:
            raise InputError(f"There is no field {key!r}. {suggest(str(key), FIELDS)}")
        require(key not in own or key not in shared, f"{key} is given twice: in the record, and as an argument.")
    require("actions" in fields, "The record has no actions.")
    if "action_space" in fields:
        check_space(fields["action_space"])
    space = fields["action_space"] = find_space(fields.get("action_space"))
    if bootstrap:
        require("previous_first_order" not in fields, "bootstrap_context excludes previous_first_order.")
        require(space.needs_state or "current_state" not in fields, f"The space {space.name!r} takes no current_state.")
    if isinstance(item, Episode):  # A recording begins at rest, where its first action puts it.
        as_chunk(item.actions, space.width, "It")
        defaults: dict[str, Any] = {"fps": item.fps}
        defaults |= {"current_state": item.actions[0]} if space.needs_state else {}
        defaults |= {"previous_first_order": np.zeros(space.width)} if space.needs_previous else {}
        fields = defaults | fields
    return fields


def _episodes(fields: Mapping[str, Any]) -> list[Any]:
    """The episodes of a record, without their padding."""
    actions = fields["actions"]
    actions = as_array(actions, "actions") if hasattr(actions, "ndim") else actions
    episodes = list(actions) if depth(actions) == 3 else [actions]
    if "lengths" not in fields:
        return episodes
    require(all(map(depth, episodes)), "actions must be an array of frames, not one value.")
    lengths = as_array(fields["lengths"], "lengths").reshape(-1)
    sound = lengths.dtype.kind in "iu" and len(lengths) == len(episodes)
    require(sound, f"lengths must hold one integer for each of the {len(episodes)} episodes.")
    for length, episode in zip(lengths, episodes, strict=True):
        require(0 <= length <= len(episode), f"lengths holds {length}, for an episode of {len(episode)} frames.")
    return [episode[:length] for length, episode in zip(lengths, episodes, strict=True)]
