"""Validation of what callers pass: arrays, tensors or lists, for one action chunk or a batch of them."""

from typing import Any

import numpy as np

from tokenloom.actions.geometry.paths import Boundary, offsets_of
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace
from tokenloom.core.errors import InputError, require


def as_array(value: Any, name: str) -> np.ndarray:
    """An array of real numbers, copied only if need be. A tensor may be on any device, and of any dtype."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # numpy has no bfloat16, so 16-bit floats are widened first.
        value = (value.double() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{name} must be an array of numbers, with rows of one length.") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be an array of numbers, not of {array.dtype}.")
    return array


def require_bool(name: str, value: object) -> None:
    """Refuse anything but a boolean, 0, 1 or None. The string "false", above all, would count as true."""
    if not (value is None or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1))):
        raise InputError(f"{name} must be True or False, not {value!r:.60}.")


def as_chunk(value: Any, width: int, name: str) -> np.ndarray:
    chunk = as_array(value, name)
    if not chunk.size:
        raise InputError(f"{name} is empty.")
    if chunk.ndim != 2 or chunk.shape[1] != width:
        raise InputError(f"{name} has the shape {chunk.shape}, but the action space needs (frames, {width}).")
    return chunk


def depth(value: Any) -> int:
    """The number of axes. Only the first item of each list counts, since a batch may be ragged."""
    if isinstance(value, list | tuple):
        return 1 + (depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def as_batch(actions: Any, width: int) -> tuple[Floats, Integers, bool]:
    """The rows of one chunk or of several, their offsets, and whether they came as a batch."""
    batched = depth(actions) == 3
    if batched:
        actions = as_array(actions, "actions") if hasattr(actions, "ndim") else actions
        chunks = [as_chunk(chunk, width, f"Chunk {i}") for i, chunk in enumerate(actions)]
    else:
        chunks = [as_chunk(actions, width, "The chunk")]
    require(chunks, "The batch is empty.")
    return np.concatenate(chunks, dtype=np.float64), offsets_of([len(chunk) for chunk in chunks]), batched


def as_held_chunks(actions: Any, lengths: Any, mask: Any) -> list[Floats]:
    """One chunk or a batch, as a list of finite chunks in which each padded frame repeats the last real one."""
    require(lengths is None or mask is None, "Give lengths or mask, not both.")
    require(depth(actions) in (2, 3), "The actions must be a chunk (frames, dimensions), or a batch of chunks.")
    actions = as_array(actions, "actions") if hasattr(actions, "ndim") else actions
    batch = actions if depth(actions) == 3 else [actions]
    chunks = [as_array(chunk, f"Chunk {number}").astype(np.float64) for number, chunk in enumerate(batch)]
    require(chunks, "The batch is empty.")
    chunks = [as_chunk(chunk, chunks[0].shape[1], f"Chunk {number}") for number, chunk in enumerate(chunks)]
    sizes = [len(chunk) for chunk in chunks]
    if mask is not None:
        lengths = lengths_of_mask(mask, sizes)
    lengths = np.atleast_1d(as_array(sizes if lengths is None else lengths, "lengths"))
    valid = lengths.shape == (len(chunks),) and lengths.dtype.kind in "iu"
    require(valid, f"lengths must have an integer for each of the {len(chunks)} chunks.")
    for number, (chunk, length) in enumerate(zip(chunks, lengths, strict=True)):
        require(0 < length <= len(chunk), f"Chunk {number} needs 1 to {len(chunk)} real frames, not {length}.")
        chunk[length:] = chunk[length - 1]
        require(np.isfinite(chunk).all(), f"Chunk {number} has a value that is not a finite number.")
    return chunks


def lengths_of_mask(mask: Any, sizes: list[int]) -> Integers:
    """The number of real entries in each row of a mask, whose rows have these sizes and are padded on the right."""
    real = np.atleast_2d(as_array(mask, "mask")).astype(bool)
    valid = real.ndim == 2 and [real.shape[1]] * len(real) == sizes
    require(valid, f"mask has the shape {real.shape}, but the batch needs ({len(sizes)}, {max(sizes)}).")
    require(
        (real[:, :-1] >= real[:, 1:]).all(), "mask must be True for real entries, and False for padding after them."
    )
    return real.sum(axis=1)


def as_ids(tokens: Any) -> Integers:
    ids = as_array(tokens, "The tokens")
    require(ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size), "The tokens must be a row of integers.")
    return ids.astype(np.int64)


def as_max_step(max_step: Any, width: int) -> np.ndarray:
    """The largest step of each of `width` columns, from one number or from one for each."""
    steps = as_array(max_step, "max_step")
    valid = steps.shape in ((), (width,)) and (steps >= 0).all()
    require(valid, f"max_step must be 0 or more: one number, or one for each of the {width} columns.")
    return np.broadcast_to(steps, width)


def as_boundary(space: ActionSpace, count: int, current_state: Any, previous_first_order: Any) -> Boundary:
    """Require the arguments that the space needs, and refuse the others. One row may serve all `count` chunks."""
    boundary, width = {}, space.width
    for name, value, needed, why in (
        ("current_state", current_state, space.needs_state, "absolute"),
        ("previous_first_order", previous_first_order, space.needs_previous, "second-order"),
    ):
        if (value is not None) != needed:
            verdict = f"has {why} components, so it needs" if needed else f"has no {why} component, so it takes no"
            raise InputError(f"The space {space.name!r} {verdict} {name}.")
        if needed:
            rows = as_array(value, name)
            if rows.shape not in ((width,), (count, width)):
                raise InputError(f"{name} has the shape {rows.shape}, but must be laid out as an action: ({width},).")
            boundary[name] = np.full((count, width), rows, np.float64)
    return boundary


def boundary_at_rest(space: ActionSpace, action: Floats) -> Boundary:
    """The boundary of a robot that stands still where `action` puts it."""
    boundary = {"current_state": action} if space.needs_state else {}
    return boundary | ({"previous_first_order": np.zeros(space.width)} if space.needs_previous else {})
