"""Find arrays whose time axis is unusual: stored as (columns, frames), or recorded one step late."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tokenloom.sources.io.notes import Notes
from tokenloom.sources.robot.keys import Selection, action_key
from tokenloom.sources.robot.recording import Recording, Series, read_numbers

_MANY_COLUMNS = 32  # Few robots have more action columns than this, and few episodes have fewer frames.
_TOO_MANY_COLUMNS = 100
# LIBERO's create_dataset.py writes these attributes. Replays of it, such as OpenVLA's, have the same keys without them.
_LIBERO_ATTRIBUTES = ("bddl_file_name", "env_args.bddl_file", "macros_image_convention", "problem_info.problem_name")
_LIBERO_KEYS = ("obs/ee_states", "obs/gripper_states", "obs/joint_states", "robot_states")


def put_time_first(recording: Recording, chosen: Selection, width: int | None, notes: Notes) -> Recording:
    """Transpose the arrays that are clearly stored as (columns, frames). If none is chosen, return `recording` itself.

    `width` is that of the action array in earlier episodes.
    """
    if recording.is_table:
        return recording
    shape = recording.series[action_key(chosen)].shape
    is_time_last = len(shape) == 2 and _is_time_last(recording, chosen, width, notes)
    frames = shape[1] if is_time_last else shape[0]
    lengths = (frames, frames + 1)
    transposed = {
        key: Series(series.shape[::-1], partial(_read_transposed, recording, key))
        for key, series in recording.series.items()
        if series.numeric and not series.names and len(series.shape) == 2
        if series.shape[1] in lengths and series.shape[0] not in lengths
    }
    used = [key for key in dict(chosen[0] + chosen[1]) if key in transposed]
    if not used:
        return recording
    notes.warn(f"episode(s) store {', '.join(map(repr, used))} as (columns, frames), which is transposed.")
    return replace(recording, series={**recording.series, **transposed}, is_corrected=True)


def _is_time_last(recording: Recording, chosen: Selection, width: int | None, notes: Notes) -> bool:
    """Judge the actions by the other arrays, then by earlier episodes, and then by their own shape and smoothness."""
    key, state_keys = action_key(chosen), dict(chosen[1])
    rows, columns = recording.series[key].shape
    if rows >= columns or recording.series[key].names or columns == width:
        return False
    others = [series.shape for name, series in recording.series.items() if name != key and series.numeric]
    along_rows = {shape for shape in others if shape[0] in (rows, rows + 1)}
    along_columns = {shape for shape in others if len(shape) < 3 and shape[-1] in (columns, columns + 1)}
    if along_rows - along_columns:
        return False
    if columns <= 2 * rows:
        return False
    if rows == width:
        return True
    if columns <= _MANY_COLUMNS:
        # A vector of that length may hold a limit for each column, so only the states count as evidence.
        return any(recording.series[name].shape in along_columns - along_rows for name in state_keys)
    values = read_numbers(recording, key)
    # A trajectory changes much less from frame to frame than from column to column.
    down = np.abs(np.diff(values, axis=0)).mean() if rows > 1 else np.nan
    across = np.abs(np.diff(values, axis=1)).mean()
    if down < across / 3:
        return False
    is_implausible = rows <= _MANY_COLUMNS and columns >= _TOO_MANY_COLUMNS
    if across < down / 3 or is_implausible or along_columns - along_rows:
        return True
    notes.warn(
        f"episode(s) have far more columns than frames in {key!r}, and are read as stored. "
        "If the array is (columns, frames), save it transposed."
    )
    return False


def _read_transposed(recording: Recording, key: str) -> Any:
    return read_numbers(recording, key).T


def libero_late_keys(recording: Recording) -> tuple[str, ...]:
    """The keys that LIBERO records after each action. Its `states`, the simulator's, are from before the action."""
    if recording.metadata.keys().isdisjoint(_LIBERO_ATTRIBUTES) or recording.series.keys().isdisjoint(_LIBERO_KEYS):
        return ()
    if _joints_match_simulator(recording):  # A replay has put the observations right, and copied the attributes.
        return ()
    return tuple(key for key in recording.series if key.startswith("obs/") or key == "robot_states")


def _joints_match_simulator(recording: Recording) -> bool:
    """Whether the observed joints move, and equal the same frame's simulator state: the time, and then the joints."""
    if not {"states", "obs/joint_states"} <= recording.series.keys():
        return False
    joints = read_numbers(recording, "obs/joint_states")[1:]
    simulated = read_numbers(recording, "states")[1:, 1 : 1 + joints.shape[1]]
    moves = bool(np.diff(joints, axis=0).any())
    return moves and joints.shape == simulated.shape and np.allclose(joints, simulated, rtol=0, atol=1e-6)
