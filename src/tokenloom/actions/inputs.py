"""What callers pass: arrays, tensors or lists, for one chunk or a batch, with the context before each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenloom.actions import motion
from tokenloom.actions.geometry import BadValue, Geometry, State, offsets_of
from tokenloom.actions.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace
from tokenloom.core.errors import InputError, require

Context = dict[str, Floats]  # current_state and previous_first_order, where needed, with a row for each chunk.


def as_array(value: Any, name: str) -> np.ndarray:
    """Real numbers, without a copy where none is needed. A tensor may be on any device, and of any type."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{name} must be an array of numbers, with rows of one length.") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype}.")
    return array


def as_chunk(value: Any, width: int, name: str) -> np.ndarray:
    chunk = as_array(value, name)
    if not chunk.size:
        raise InputError(f"{name} is empty.")
    if chunk.ndim != 2 or chunk.shape[1] != width:
        raise InputError(f"{name} has the shape {chunk.shape}, but the action space needs (frames, {width}).")
    return chunk


def depth(value: Any) -> int:
    """The number of axes, by the first item of each list, as a batch may be ragged."""
    if isinstance(value, list | tuple):
        return 1 + (depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def as_batch(actions: Any, width: int) -> tuple[Floats, Integers, bool]:
    """The rows of one chunk or of several, their offsets, and whether they came as a batch."""
    batched = depth(actions) == 3
    if batched and hasattr(actions, "ndim"):
        actions = as_array(actions, "actions")
    chunks = [
        as_chunk(c, width, f"Chunk {i}" if batched else "The chunk")
        for i, c in enumerate(actions if batched else [actions])
    ]
    require(chunks, "The batch is empty.")
    return np.concatenate(chunks, dtype=np.float64), offsets_of([len(chunk) for chunk in chunks]), batched


def as_ids(tokens: Any) -> Integers:
    ids = as_array(tokens, "The tokens")
    require(ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size), "The tokens must be a row of integers.")
    return ids.astype(np.int64)


def as_context(space: ActionSpace, count: int, current_state: Any, previous_first_order: Any) -> Context:
    """Require what the space needs, and refuse the rest. One row may stand for all `count` chunks."""
    context = {}
    for name, value, needed, why in (
        ("current_state", current_state, space.needs_state, "absolute"),
        ("previous_first_order", previous_first_order, space.needs_previous, "second-order"),
    ):
        if (value is not None) != needed:
            verdict = f"has {why} components, so it needs" if needed else f"has no {why} component, so it takes no"
            raise InputError(f"The space {space.name!r} {verdict} {name}.")
        if needed:
            rows = as_array(value, name)
            if rows.shape not in ((space.width,), (count, space.width)):
                raise InputError(
                    f"{name} has the shape {rows.shape}, but must be laid out as an action: ({space.width},)."
                )
            context[name] = np.empty((count, space.width))
            context[name][:] = rows
    return context


def starting_points(geometry: Geometry, count: int, context: Context) -> tuple[Floats, Floats | None]:
    """The point before each chunk, and for second order the delta that led to it."""
    anchored = [c for c in geometry.components if c.mode == "absolute" and c.kind != "level"]
    second = [c for c in geometry.components if c.order == 2]
    name = "current_state"
    try:
        points = geometry.to_points(context.get(name, np.empty((count, 0))), anchored)
        name = "previous_first_order"
        return points, geometry.to_points(context[name], second, still=True) if second else None
    except BadValue as error:
        raise BadValue(error.row, f"{name}, {error}") from None


def start(geometry: Geometry, count: int, context: Context, name: Callable[[int], str] = "Chunk {}".format) -> State:
    """The decoder's state before each chunk."""
    try:
        return geometry.state(*starting_points(geometry, count, context))
    except BadValue as error:
        raise InputError(f"{name(error.row)}: {error}.") from None


def context_after(space: ActionSpace, geometry: Geometry, before: Floats, last: Floats) -> Context:
    """The context that follows the points `last`, each of which came after its row of `before`."""
    context = {}
    if space.needs_state:
        context["current_state"] = geometry.from_points(last, space.width)
    if space.needs_previous:
        context["previous_first_order"] = geometry.from_points(motion.changes(geometry.axes, before, last), space.width)
    return context


def located(error: BadValue, offsets: Integers, names: Sequence[tuple[str, int]] | None = None) -> InputError:
    """The error with its chunk and frame. `names` gives each chunk's name, and the number of its first frame."""
    chunk = int(np.searchsorted(offsets, error.row, side="right")) - 1
    name, first = names[chunk] if names else (f"Chunk {chunk}", 0)
    return InputError(f"{name}, frame {first + error.row - offsets[chunk]}, {error}.")
