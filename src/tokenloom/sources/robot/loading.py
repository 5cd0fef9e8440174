"""Load the chosen columns of a recording as an episode, and validate their values."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.split_names import SplitName
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.cameras.footage import Footage
from tokenloom.sources.robot.keys import Column
from tokenloom.sources.robot.recording import Recording, bad_value_error, read_numbers


@dataclass(frozen=True)
class Episode:
    """One demonstration. Its numbers are finite, and in the units that they were stored in."""

    name: str  # The file and the episode within it, for messages.
    actions: NDArray[np.float64]  # (frames, action columns), with at least one frame.
    states: NDArray[np.float64] | None  # Each row is the observation before that frame's action.
    fps: float | None  # None unless it is stored, or clear from the timestamps.
    task: str  # The language instruction of the first frame, or "" if there is none.
    action_names: tuple[str, ...] | None
    state_names: tuple[str, ...] | None
    cameras: tuple[str, ...]  # The keys of images and videos, which are read only on demand.
    success: bool | None = None  # None if the files do not say.
    split: SplitName | None = None  # The split that the files put it in, if any.
    frame_tasks: tuple[str, ...] | None = None  # The instruction of each frame, if it changes within the episode.
    is_corrected: bool = False  # Whether version 1 of the token store holds other arrays, tasks or names for it.
    unused: tuple[str, ...] = ()  # The numeric keys that are not read. A column of a key that is read is `KEY.N`.
    footage: Mapping[str, Footage] = field(default_factory=dict, repr=False, compare=False)  # One for each camera.

    def images(self, camera: str) -> NDArray[np.uint8]:
        """Decode a camera's frames as (frames, height, width, 3): RGB at the stored size, one for each action."""
        if camera not in self.footage:
            advice = suggest(str(camera), self.footage) if self.footage else "It has no cameras."
            raise InputError(f"{self.name} has no camera {camera!r}. {advice}")
        footage = self.footage[camera]
        try:
            images = np.empty((len(self.actions), *footage.probe().size, 3), np.uint8)
            for number, frame in enumerate(footage.frames()):
                if frame.shape != images.shape[1:]:
                    raise InputError(f"the size changes at frame {number}. Use episode.footage[camera].frames().")
                images[number] = frame
        except InputError as error:
            raise type(error)(f"{self.name}, camera {camera!r}: {error}") from error
        return images


def load_episode(
    recording: Recording, action_columns: list[Column], state_columns: list[Column], notes: Notes
) -> Episode:
    actions = load_actions(recording, action_columns)
    frames = len(actions)
    frame_tasks = recording.frame_tasks(frames)
    chosen = dict(action_columns + state_columns)
    footage = {
        key: Footage(stored, frames, is_late=key in recording.late_keys)
        for key, stored in recording.frames.items()
        if key not in chosen or key in keys.camera_keys(recording)
    }
    episode = Episode(
        name=recording.name,
        actions=actions,
        states=_load_columns(recording, state_columns, frames, "--data.states") if state_columns else None,
        fps=_frame_rate(recording, notes),
        task=frame_tasks[0] if frame_tasks else recording.task,
        action_names=_column_names(recording, action_columns),
        state_names=_column_names(recording, state_columns),
        cameras=tuple(footage),
        success=recording.success,
        split=recording.split,
        frame_tasks=frame_tasks,
        is_corrected=recording.is_corrected or recording.has_scalar_description or frame_tasks is not None,
        footage=footage,
    )
    is_late = [key in recording.late_keys for key, _ in state_columns]
    return _shift_late_states(episode, is_late, notes) if any(is_late) else episode


def load_actions(recording: Recording, columns: list[Column]) -> NDArray[np.float64]:
    for key, _ in columns:
        shape = recording.series[key].shape
        require(len(shape) < 3, f"{recording.name}: {key!r} is {shape}, not (frames, columns). Reshape it.")
    return _load_columns(recording, columns, recording.series[columns[0][0]].shape[0], "--data.actions")


def _shift_late_states(episode: Episode, is_late: list[bool], notes: Notes) -> Episode:
    """Give each action the observation before it. The first action has none, and is dropped."""
    assert episode.states is not None
    require(len(episode.actions) > 1, f"{episode.name} has one frame, and no observation before it. Remove it.")
    notes.remark(
        "episode(s) of LIBERO store the observation after each action. Each action is given the observation "
        "before it, and the first action, which has none, is dropped."
    )
    tasks = episode.frame_tasks[1:] if episode.frame_tasks else ()
    return replace(
        episode,
        actions=episode.actions[1:],
        states=np.where(is_late, episode.states[:-1], episode.states[1:]),
        task=tasks[0] if tasks else episode.task,
        frame_tasks=tasks if len(set(tasks)) > 1 else None,
        is_corrected=True,
        footage={key: replace(footage, dropped=1) for key, footage in episode.footage.items()},
    )


def _load_columns(recording: Recording, columns: list[Column], frames: int, flag: str) -> NDArray[np.float64]:
    """Load columns as one array. States may have one more row, the outcome of the last action, which is dropped."""
    arrays = {key: read_numbers(recording, key) for key in dict(columns)}
    for key, array in arrays.items():
        require(
            len(array) == frames or (flag == "--data.states" and len(array) == frames + 1),
            f"{recording.name}: {key!r} has {len(array)} frames, but there are {frames} actions. "
            f"Repair it, or choose other keys with {flag}.",
        )
    values = np.column_stack([arrays[key][:frames, index] for key, index in columns])
    if not np.isfinite(values).all():
        frame, position = np.argwhere(~np.isfinite(values))[0]
        raise bad_value_error(recording, columns[position][0], frame, columns[position][1])
    return values


def _column_names(recording: Recording, columns: list[Column]) -> tuple[str, ...] | None:
    """Name each column by its stored name, or else by its key and index. One array without names gives None."""
    names = []
    for key, index in columns:
        series = recording.series[key]
        if len(series.shape) > 1 and not series.names and len(dict(columns)) == 1:
            return None
        default = f"{key}.{index}" if series.width > 1 else key
        names.append(series.names[index] if series.names else default)
    return tuple(names) or None


def _frame_rate(recording: Recording, notes: Notes) -> float | None:
    if recording.fps:
        return recording.fps
    if rates := recording.stored_rates:
        notes.warn(
            f"episode(s) store the frame rate {rates[0]!r:.40}, which is not a number above 0, and is ignored. "
            "Store a number, or give --robot.fps."
        )
    return _estimate_fps(recording)


def _estimate_fps(recording: Recording) -> float | None:
    """Estimate the frame rate to three digits, if the timestamps are evenly spaced and plausible as seconds."""
    for key in recording.series:
        with suppress(InputError):  # A time column may hold dates instead of numbers.
            is_time = keys.SECONDS_KEY.fullmatch(keys.normalize_key(key))
            if is_time and len(steps := np.diff(read_numbers(recording, key)[:, 0])):
                step = np.median(steps)
                even = abs(steps - step) < 0.2 * step
                if 0.0005 < step < 0.9 and even.mean() >= 0.9:
                    return float(f"{1 / steps[even].mean():.3g}")
    return None
