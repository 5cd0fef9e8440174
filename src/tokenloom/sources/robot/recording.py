"""The type that every robot reader yields: the arrays of one episode, with their shapes, loaded lazily."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import as_flag
from tokenloom.sources.io.split_names import SplitName
from tokenloom.sources.robot.cameras.footage import StoredFrames

_NUMBER_LIKE = re.compile(r"\W*(\d|(nan|inf|infinity)$)", re.IGNORECASE)
# The normalized names of metadata, in order of preference. "task" comes last, because beside an instruction it tends
# to be only a category.
_TASK_KEYS = ("texts", "prompt", "lang", "language", "languageinstruction", "instruction", "taskdescription", "task")
_FPS_KEYS = ("fps", "controlfreq", "controlfrequency", "frequency", "hz")
SUCCESS_KEYS = (
    *("success", "issuccess", "successful", "issuccessful", "succeeded"),
    *("episodesuccess", "isepisodesuccessful", "tasksuccess", "nextsuccess"),
)
_OUTCOMES = {"success": True, "failure": False}


@dataclass(frozen=True)
class Series:
    """A stored array whose first axis is time. Nothing is loaded until `read` is called."""

    shape: tuple[int, ...]
    read: Callable[[], Any]
    numeric: bool = True
    names: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True)
class Recording:
    """One episode as it is stored, before actions and states are chosen. `metadata` is what is not per frame."""

    name: str
    series: Mapping[str, Series]
    metadata: Mapping[str, Any]
    cameras: tuple[str, ...] = ()
    is_table: bool = False
    split: SplitName | None = None
    late_keys: tuple[str, ...] = ()  # The series that hold the observation after each action, instead of before it.
    is_corrected: bool = False  # As in `Episode`.
    frames: Mapping[str, StoredFrames] = field(default_factory=dict)  # Where the frames of each camera are.

    @property
    def task(self) -> str:
        """The language instruction, or "" if none is stored."""
        texts = (self._find_metadata(name) for name in _TASK_KEYS)
        return next((text.strip() for text in texts if isinstance(text, str)), "")

    @property
    def fps(self) -> float | None:
        """The control frequency in frames a second, or None if none is stored."""
        rates = self.stored_rates
        return next((float(rate) for rate in rates if isinstance(rate, int | float) and 0 < rate < math.inf), None)

    @property
    def stored_rates(self) -> list[Any]:
        """Whatever is stored under the names of a frame rate, be it a number or not."""
        return [rate for name in _FPS_KEYS if (rate := self._find_metadata(name)) is not None]

    @property
    def success(self) -> bool | None:
        """Whether the episode succeeded, or None if that is not stored. Of per-frame flags, one true is enough."""
        for name in SUCCESS_KEYS:
            stored = [value for key, value in self.metadata.items() if leaf_name(key) == name]
            stored += [series.read() for series in self._find_series(name)]
            for values in stored:
                flags = {_as_outcome(_to_python(value)) for value in np.asarray(values, dtype=object).flat} - {None}
                if flags:
                    return True in flags
        return None

    @property
    def has_scalar_description(self) -> bool:
        """Whether the task or the frame rate is an array without axes, which version 1 of the token store lacks."""
        names = (*_TASK_KEYS, *_FPS_KEYS)
        return any(leaf_name(key) in names and _is_scalar_array(value) for key, value in self.metadata.items())

    def frame_tasks(self, frames: int) -> tuple[str, ...] | None:
        """The instruction of each frame, or None if it never changes. A frame without one keeps the one before."""
        for name in _TASK_KEYS:
            for series in self._find_series(name):
                if series.shape[0] in (frames, frames + 1) and series.width == 1:
                    tasks = [self.task]
                    for text in map(_to_python, np.asarray(series.read(), dtype=object).flat[:frames]):
                        is_given = isinstance(text, str) and (text.strip() or not self.is_table)
                        tasks.append(text.strip() if is_given else tasks[-1])
                    if len(set(tasks[1:])) > 1:
                        return tuple(tasks[1:])
            if isinstance(self._find_metadata(name), str):
                break
        return None

    def _find_series(self, name: str) -> list[Series]:
        return [series for key, series in self.series.items() if leaf_name(key) == name]

    def _find_metadata(self, name: str) -> Any:
        """Return the metadata of that name at any depth, or else the first value of a series of that name."""
        values = [value for key, value in self.metadata.items() if leaf_name(key) == name]
        values = values or [series.read() for series in self._find_series(name)]
        return _to_python(next(np.asarray(values[:1], dtype=object).flat, None))


Recordings = Iterator[Recording]


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of nested lists, judging by their first items."""
    return (len(value), *shape_of(value[0] if value else None)) if isinstance(value, list) else ()


def to_series(values: list[Any]) -> Series:
    """Wrap Python values as a series. One number makes it numeric, so that a bad value cannot hide a column."""
    return Series(shape_of(values), lambda: values, _has_number(values))


def read_numbers(recording: Recording, key: str) -> NDArray[np.float64]:
    """Load a series as (frames, width). A ragged or non-numeric value is refused. The caller checks for NaN."""
    series = recording.series[key]
    values = series.read()
    require(len(values), f"{recording.name}: {key!r} has no frames. Remove the episode.")
    try:
        return np.array(values, dtype=np.float64).reshape(len(values), series.width)
    except (ValueError, TypeError, OverflowError):
        pass  # The loop below finds the value that is at fault.
    for frame, value in enumerate(values):
        row = np.asarray(value, dtype=object).ravel()
        if len(row) != series.width:
            problem = f"expected {series.width} value(s), found {len(row)}. Give every frame the same number."
            raise InputError(f"{recording.name}, frame {frame}, {key!r}: {problem}")
        for index, cell in enumerate(row):
            try:
                float(cell)
            except (ValueError, TypeError, OverflowError):
                raise bad_value_error(recording, key, frame, index) from None
    raise InputError(f"{recording.name}: the frames of {key!r} are nested unevenly. Give them one shape.")


def bad_value_error(recording: Recording, key: str, frame: int, index: int) -> InputError:
    """Build an error that shows a value as it is stored. Frames and columns count from 0."""
    series = recording.series[key]
    value = np.asarray(series.read()[frame], dtype=object).ravel()[index]
    column = f"{series.names[index] if series.names else index} of " if len(series.shape) > 1 else ""
    found = "an empty value" if value in (None, "") else repr(value)[:40]
    return InputError(
        f"{recording.name}, frame {frame}, column {column}{key!r}: expected a finite number, found {found}. "
        "Repair it, or choose other columns with --data.actions and --data.states."
    )


def is_description(key: str) -> bool:
    """Whether a key holds the task, the frame rate or the success of an episode."""
    return leaf_name(key) in (*_TASK_KEYS, *_FPS_KEYS, *SUCCESS_KEYS)


def recording_name(source: object, episode: object, number: int) -> str:
    """Name one of the recordings that share an episode index. They count from 1."""
    return f"{source}, episode {episode}" if number == 1 else f"{source}, recording {number} of episode {episode}"


def _to_python(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) or _is_scalar_array(value) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.ndim


def _as_outcome(value: Any) -> bool | None:
    return _OUTCOMES.get(str(value).strip().lower(), as_flag(value))


def _has_number(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_number, value))
    return bool(_NUMBER_LIKE.match(value)) if isinstance(value, str) else isinstance(value, int | float)


def leaf_name(key: str) -> str:
    """Return the last part of a nested key, normalized: "controlfreq" for "env_args.env_kwargs.control_freq"."""
    return re.sub(r".*[./]|[\s_-]", "", key).casefold()
