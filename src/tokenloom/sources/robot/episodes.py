"""Read robot episodes: choose the action and state columns of each recording, load them and validate them."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.fields import normalize_name
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.readers import PLAIN_TEXT_SUFFIXES, format_suffix
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.formats import BINARY_READERS, find_sources, format_of, read_recordings
from tokenloom.sources.robot.keys import Column, NoActionsError
from tokenloom.sources.robot.recording import Recording, bad_value_error, read_numbers
from tokenloom.sources.text.columns import TEXT_COLUMNS

log = logging.getLogger(__name__)

T = TypeVar("T")
Selection = tuple[list[Column], list[Column]]  # The action columns and the state columns.

_HIDDEN_OR_README = re.compile(r"\.|readme|licen[cs]e", re.IGNORECASE)
_TEXT_OR_CHAT_COLUMNS = TEXT_COLUMNS | {"messages", "conversations", "completion", "response", "answer"}


@dataclass(frozen=True)
class Episode:
    """One demonstration. Its numbers are finite, and in the units that they were stored in."""

    name: str  # The file and the episode within it, for messages.
    actions: NDArray[np.float64]  # (frames, action columns), with at least one frame.
    states: NDArray[np.float64] | None  # Each row is the observation before that frame's action.
    fps: float | None  # None unless it is stored, or clear from the timestamps.
    task: str  # The language instruction, or "" if there is none.
    action_names: tuple[str, ...] | None
    state_names: tuple[str, ...] | None
    cameras: tuple[str, ...]  # The keys of images and videos, which are never read.
    success: bool | None = None  # None if the files do not say.
    split: Literal["train", "validation", "test"] | None = None  # The split that the files put it in, if any.
    frame_tasks: tuple[str, ...] | None = None  # The instruction of each frame, if it changes within the episode.
    is_corrected: bool = False  # Whether version 1 of the token store holds other arrays, tasks or names for it.


def read_episodes(
    path: str | os.PathLike[str],
    *,
    actions: Sequence[str] = (),
    states: Sequence[str] | None = (),
    encoding: str | None = None,
) -> Iterator[Episode]:
    """Stream the episodes of a file, a folder or a glob, in natural order.

    `actions` and `states` are keys, columns or glob patterns of them, joined in order; `()` finds the default
    ones, and `states=None` reads none. Raises `InputError` on reaching a broken file or value.
    """
    actions = [actions] if isinstance(actions, str) else actions
    states = [states] if isinstance(states, str) else states
    yield from _read_sources(find_sources(path), actions, states, encoding)


def read_joined_episodes(
    paths: Sequence[str],
    actions: Sequence[str],
    states: Sequence[str],
    encoding: str | None,
    notes: Notes,
    *,
    by_content: bool,
    split_files: bool,
) -> Iterator[Episode]:
    """The episodes of several paths, with the same columns. A file that a later path also names belongs to that one.

    With `by_content`, the files of each path are sorted by their first episodes, so that their names do not matter.
    """
    groups: list[list[Path]] = []
    for path in reversed(paths):
        taken = {source.resolve() for group in groups for source in group}
        sources = [source for source in find_sources(path) if source.resolve() not in taken]
        require(sources, f"Every file of {path} is in the validation data, so nothing is left to train on.")
        if by_content and len(sources) > 1:
            sources.sort(key=lambda source: _content_key(source, actions, encoding))
        groups.insert(0, sources)
    return _read_sources([source for group in groups for source in group], actions, states, encoding)


def _content_key(source: Path, actions: Sequence[str], encoding: str | None) -> bytes:
    """A hash of the actions of a file's first episode. It is the same whatever the order of their columns."""

    def hash_actions(recording: Recording) -> bytes:
        columns, _ = keys.choose_columns(recording, actions, None, assume_actions=True)
        return hashlib.sha256(np.sort(_to_episode(recording, columns, []).actions).tobytes()).digest()

    return _probe(source, hash_actions, None, encoding, actions) or b""


def _read_sources(
    sources: Sequence[Path], actions: Sequence[str], states: Sequence[str] | None, encoding: str | None
) -> Iterator[Episode]:
    # If any file has an action key, a table without one is unrelated, and its columns are not assumed to be actions.
    assume_actions = len(sources) == 1 or not any(_probe(each, _has_action_key, 1, encoding) for each in sources)
    first: tuple[str, Selection] | None = None
    skipped: dict[Path, InputError] = {}
    for source in sources:
        with blame_file(source):
            # A source counts as skipped until it yields an episode.
            skipped[source] = InputError(f"{source} holds no frames. Check the path.")
            for recording in read_recordings(source, encoding, actions):
                try:
                    chosen = keys.choose_columns(recording, actions, states, assume_actions)
                except NoActionsError as error:
                    if source not in skipped:
                        raise
                    skipped[source] = error
                    break
                skipped.pop(source, None)
                if first is None:
                    first = recording.name, chosen
                    _log_selection(recording, *chosen, named=bool(actions))
                yield _to_episode(recording, *_align_columns(recording.name, chosen, *first))
    if first is None:
        raise next(iter(skipped.values()))
    if skipped:
        names = ", ".join(map(str, list(skipped)[:5]))
        log.warning("Skipped %d file(s) without actions, such as %s.", len(skipped), names)


def is_robot_data(path: str | os.PathLike[str]) -> bool:
    """Whether `path` surely holds episodes. Only the first records of the first few files are looked at."""
    with suppress(InputError):
        sources = find_sources(path)
        # A stray array or table does not turn a folder of texts into robot data.
        files = () if format_of(Path(path)) else Path(path).rglob("*")
        visible = (file for file in files if not _HIDDEN_OR_README.match(file.name))
        has_texts = any(format_suffix(file) in PLAIN_TEXT_SUFFIXES for file in visible)
        if all(format_of(source) in BINARY_READERS for source in sources) and not has_texts:
            return True
        has_actions = any(_probe(source, _has_action_key, 1) for source in sources[:5])
        return has_actions or (not has_texts and all(_probe(each, keys.is_numeric_table, 20) for each in sources[:5]))
    return False


def _probe(
    source: Path,
    test: Callable[[Recording], T],
    limit: int | None,
    encoding: str | None = None,
    actions: Sequence[str] = (),
) -> T | None:
    """Apply `test` to the first episode in the first `limit` records of a source. An unreadable source gives None.

    Errors and warnings are silenced, because reading the source in full reports them.
    """
    readers = logging.getLogger("tokenloom.sources")
    level = readers.level
    readers.setLevel(logging.ERROR)
    try:
        with suppress(InputError), blame_file(source):
            for recording in read_recordings(source, encoding, actions, limit):
                return test(recording)
    finally:
        readers.setLevel(level)
    return None


def _has_action_key(recording: Recording) -> bool:
    """Whether a recording has a default action key that holds numbers."""
    found = keys.match_layout(recording, keys.ACTIONS)
    width = sum(read_numbers(recording, key).shape[1] for key in found)
    names = {*map(normalize_name, recording.series)}
    if width == 1 and names & _TEXT_OR_CHAT_COLUMNS and not keys.match_layout(recording, keys.STATES):
        return False  # These are texts with a label that is called action.
    # A single column such as "action_count" is not enough.
    return width > 1 or [*map(keys.normalize_key, found)] in (["action"], ["actions"])


def _align_columns(name: str, chosen: Selection, first_name: str, first: Selection) -> Iterator[list[Column]]:
    """Yield the action columns, then the state columns, in the first episode's order. A mismatch is refused."""
    for flag, columns, expected in zip(("--data.actions", "--data.states"), chosen, first, strict=True):
        positions = {(keys.normalize_key(key), index): position for position, (key, index) in enumerate(expected)}
        same = {(keys.normalize_key(key), index) for key, index in columns} == positions.keys()
        # One array of the same width may have another key, such as "actions" for "action".
        renamed = len(dict(columns)) == len(dict(expected)) == 1 and len(columns) == len(expected)
        require(
            same or renamed,
            f"{name} has {_describe(columns)}, but {first_name} has {_describe(expected)}. "
            f"Read them apart, or choose columns that both have with {flag}.",
        )
        if same:
            columns = sorted(columns, key=lambda column: positions[keys.normalize_key(column[0]), column[1]])
        yield columns


def _to_episode(recording: Recording, action_columns: list[Column], state_columns: list[Column]) -> Episode:
    for key, _ in action_columns:
        shape = recording.series[key].shape
        require(len(shape) < 3, f"{recording.name}: {key!r} is {shape}, not (frames, columns). Reshape it.")
    frames = recording.series[action_columns[0][0]].shape[0]
    return Episode(
        name=recording.name,
        actions=_load_columns(recording, action_columns, frames, "--data.actions"),
        states=_load_columns(recording, state_columns, frames, "--data.states") if state_columns else None,
        fps=recording.fps or _estimate_fps(recording),
        task=recording.task,
        action_names=_column_names(recording, action_columns),
        state_names=_column_names(recording, state_columns),
        cameras=keys.camera_keys(recording),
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


def _log_selection(recording: Recording, actions: list[Column], states: list[Column], named: bool) -> None:
    """Log which columns are read, and warn about action columns that are left out."""
    has_actions = named or keys.match_layout(recording, keys.ACTIONS)
    verb = "reading" if has_actions else "nothing is called action, so assuming"
    more = ". --data.actions changes"
    if states:
        more = f", and states from {_describe(states)}. --data.actions and --data.states change"
    log.info("%s: %s actions from %s%s that.", recording.name, verb, _describe(actions), more)
    non_numeric = [key for key in keys.matching("action*", recording.series) if not recording.series[key].numeric]
    if non_numeric and not named:  # For example, a gripper may be stored as "open" or "closed".
        log.warning("%s: left %s out of the actions: not numeric.", recording.name, ", ".join(non_numeric))


def _describe(columns: list[Column]) -> str:
    return f"{', '.join(dict(columns))} ({len(columns)} columns)" if columns else "nothing"
