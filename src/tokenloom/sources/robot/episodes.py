"""Files to episodes: choose the actions and states of each recording, read them and check them."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenloom.core.errors import InputError, require
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.formats import READERS, find_sources, format_of, read_recordings
from tokenloom.sources.robot.keys import Column, NoActions
from tokenloom.sources.robot.recording import Recording, bad_value, read_numbers
from tokenloom.sources.text.columns import USUAL_NAMES, fold
from tokenloom.sources.text.documents import TEXT_SUFFIXES, format_suffix

logger = logging.getLogger(__name__)

_NOTES = re.compile(r"\.|readme|licen[cs]e", re.IGNORECASE)
_PROSE = USUAL_NAMES | {"messages", "conversations", "completion", "response", "answer"}


@dataclass(frozen=True)
class Episode:
    """One demonstration. Its numbers are finite, and in the units that they were stored in."""

    name: str  # for messages: the file, and the episode in it
    actions: NDArray[np.float64]  # (T, D), T >= 1
    states: NDArray[np.float64] | None  # (T, S): the observation before each action
    fps: float | None  # only if stored, or clear from timestamps
    task: str  # "" if there is none
    action_names: tuple[str, ...] | None
    state_names: tuple[str, ...] | None
    cameras: tuple[str, ...]  # the keys of images and videos, which are never read


def read_episodes(
    path: str | os.PathLike[str],
    *,
    actions: Sequence[str] = (),
    states: Sequence[str] | None = (),
    encoding: str | None = None,
) -> Iterator[Episode]:
    """Stream the episodes of a file, a folder or a glob, in natural order.

    `actions` and `states` are keys, columns or glob patterns of them, joined in order; `()` finds the usual
    ones, and `states=None` reads none. Raises `InputError` on reaching a broken file or value.
    """
    actions = [actions] if isinstance(actions, str) else actions
    states = [states] if isinstance(states, str) else states
    sources = find_sources(path)
    # Where some file says what the actions are, a table that does not is no episode.
    assume = len(sources) == 1 or not any(_names_actions(source, encoding) for source in sources)
    first: tuple[str, list[Column], list[Column]] | None = None
    skipped: dict[Path, InputError] = {}
    for source in sources:
        with _blame(source):
            skipped[source] = InputError(f"{source} holds no frames. Check the path.")
            for recording in read_recordings(source, encoding, actions):
                try:
                    chosen = keys.choose(recording, actions, states, assume)
                except NoActions as error:
                    if source not in skipped:
                        raise
                    skipped[source] = error
                    break
                skipped.pop(source, None)
                if first is None:
                    first = recording.name, *chosen
                    _announce(recording, *chosen, named=bool(actions))
                yield _episode(recording, *_aligned(recording.name, chosen, first))
    if first is None:
        raise next(iter(skipped.values()))
    if skipped:
        names = ", ".join(map(str, list(skipped)[:5]))
        logger.warning("Skipped %d file(s) without actions, such as %s.", len(skipped), names)


def is_robot_data(path: str | os.PathLike[str]) -> bool:
    """Whether `path` surely holds episodes. Only the first records of the first few files are looked at."""
    with suppress(InputError):
        sources = find_sources(path)
        # A stray array or table does not turn a folder of texts into robot data.
        files = () if format_of(Path(path)) else Path(path).rglob("*")
        texts = any(format_suffix(file) in TEXT_SUFFIXES and not _NOTES.match(file.name) for file in files)
        if all(format_of(source) in READERS for source in sources) and not texts:
            return True
        return any(map(_names_actions, sources[:5])) or (not texts and all(map(_is_log, sources[:5])))
    return False


def _names_actions(source: Path, encoding: str | None = None) -> bool:
    """Whether the first episode of a source has a usual action key that holds numbers."""
    with _peeking(source):
        for recording in read_recordings(source, encoding, (), limit=1):
            found = keys.usual(recording, keys.ACTIONS)
            width = sum(read_numbers(recording, key).shape[1] for key in found)
            names = {*map(fold, recording.series)}
            if width == 1 and names & _PROSE and not keys.usual(recording, keys.STATES):
                return False  # Texts with a label called action.
            return width > 1 or [*map(keys.plain, found)] in (["action"], ["actions"])  # not a lone "action_count"
    return False


def _is_log(source: Path) -> bool:
    """Whether a source starts as a table of numbers, which no text could be read from."""
    with _peeking(source):
        for recording in read_recordings(source, None, (), limit=20):
            return keys.is_log(recording) and all(read_numbers(recording, key).size for key in recording.series)
    return False


@contextmanager
def _peeking(source: Path) -> Iterator[None]:
    """Keep quiet about errors and guesses, since the real pass reports them."""
    readers = logging.getLogger("tokenloom.sources")
    level = readers.level
    readers.setLevel(logging.ERROR)
    try:
        with suppress(InputError), _blame(source):
            yield
    finally:
        readers.setLevel(level)


@contextmanager
def _blame(source: Path) -> Iterator[None]:
    """Turn a failure to read `source` into an error that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # h5py, zarr, its codecs, zipfile and pyarrow share no class for a damaged file
        problem = f"it is damaged or laid out unusually ({type(error).__name__}: {error})"
        raise InputError(f"Cannot read {source}: {problem}. Copy or export it again.") from error


def _aligned(
    name: str, chosen: tuple[list[Column], list[Column]], first: tuple[str, list[Column], list[Column]]
) -> Iterator[list[Column]]:
    """The chosen action and state columns in the first episode's order. Other columns are refused."""
    for flag, ours, theirs in zip(("--data.actions", "--data.states"), chosen, first[1:], strict=True):
        places = {(keys.plain(key), index): place for place, (key, index) in enumerate(theirs)}
        same = {(keys.plain(key), index) for key, index in ours} == places.keys()
        renamed = len({key for key, _ in ours}) == len({key for key, _ in theirs}) == 1 and len(ours) == len(theirs)
        require(
            same or renamed,
            f"{name} has {_describe(ours)}, but {first[0]} has {_describe(theirs)}. "
            f"Read them apart, or choose columns that both have with {flag}.",
        )
        yield sorted(ours, key=lambda column: places[keys.plain(column[0]), column[1]]) if same else ours


def _episode(recording: Recording, action_columns: list[Column], state_columns: list[Column]) -> Episode:
    for key, _ in action_columns:
        shape = recording.series[key].shape
        require(len(shape) < 3, f"{recording.name}: {key!r} is {shape}, not (frames, columns). Reshape it.")
    frames = recording.series[action_columns[0][0]].shape[0]
    return Episode(
        name=recording.name,
        actions=_gather(recording, action_columns, frames, "--data.actions"),
        states=_gather(recording, state_columns, frames, "--data.states") if state_columns else None,
        fps=recording.fps or _rate(recording),
        task=recording.task,
        action_names=_names(recording, action_columns),
        state_names=_names(recording, state_columns),
        cameras=keys.cameras(recording),
    )


def _gather(recording: Recording, columns: list[Column], frames: int, flag: str) -> NDArray[np.float64]:
    """The columns side by side. A state may have one more row, the outcome of the last action."""
    arrays = {key: read_numbers(recording, key) for key in dict(columns)}
    for key, array in arrays.items():
        require(
            len(array) == frames or (flag == "--data.states" and len(array) == frames + 1),
            f"{recording.name}: {key!r} has {len(array)} frames, but there are {frames} actions. "
            f"Repair it, or choose other keys with {flag}.",
        )
    values = np.column_stack([arrays[key][:frames, index] for key, index in columns])
    for frame, place in np.argwhere(~np.isfinite(values))[:1]:
        raise bad_value(recording, columns[place][0], frame, columns[place][1])
    return values


def _names(recording: Recording, columns: list[Column]) -> tuple[str, ...] | None:
    """Stored names where there are any, and otherwise the key and the place. A lone array has none."""
    names = []
    for key, index in columns:
        series = recording.series[key]
        if len(series.shape) > 1 and not series.names and len(dict(columns)) == 1:
            return None
        names.append(series.names[index] if series.names else f"{key}.{index}" if series.width > 1 else key)
    return tuple(names) or None


def _rate(recording: Recording) -> float | None:
    """The rate to three digits, if timestamps are evenly spaced and plausible as seconds."""
    for key in recording.series:
        with suppress(InputError):  # dates, for one
            if keys.SECONDS.fullmatch(keys.plain(key)) and len(steps := np.diff(read_numbers(recording, key)[:, 0])):
                step = np.median(steps)
                even = abs(steps - step) < 0.2 * step
                if 0.0005 < step < 0.9 and even.mean() >= 0.9:
                    return float(f"{1 / steps[even].mean():.3g}")
    return None


def _announce(recording: Recording, actions: list[Column], states: list[Column], named: bool) -> None:
    verb = "reading" if named or keys.usual(recording, keys.ACTIONS) else "nothing is called action, so assuming"
    more = (
        f", and states from {_describe(states)}. --data.actions and --data.states change"
        if states
        else ". --data.actions changes"
    )
    logger.info("%s: %s actions from %s%s that.", recording.name, verb, _describe(actions), more)
    wordy = [key for key in keys.matching("action*", recording.series) if not recording.series[key].numeric]
    if wordy and not named:  # such as a gripper that is "open" or "closed"
        logger.warning("%s: left %s out of the actions, for want of numbers.", recording.name, ", ".join(wordy))


def _describe(columns: list[Column]) -> str:
    return f"{', '.join(dict(columns))} ({len(columns)} columns)" if columns else "nothing"
