"""Join a table of actions with the tables of states that were saved beside it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.core.errors import InputError
from tokenloom.sources.io.compression import uncompressed_name
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.formats import TABULAR_READERS, format_of, read_recordings
from tokenloom.sources.robot.recording import Recording, Recordings, Series, is_description, read_numbers

_ROLE = re.compile(
    r"(?<![a-z])((robot|joint|arm|gripper|eef?)[\W_]?)?"
    r"((?P<action>actions?)|states?|obs|observations?|qpos|proprio)(?![a-z])"
)
_UNNAMED_COLUMN = re.compile(r"(column |array\.)?\d+|array")


@dataclass(frozen=True)
class Source:
    """A file or a data set's folder. `state_tables` is None unless it is a table of actions in a set of pairs."""

    path: Path
    state_tables: tuple[Path, ...] | None = None


def pair_tables(files: Sequence[Path], has_actions: Callable[[Path], bool]) -> list[Source]:
    """Pair ep0/action.csv with ep0/state.csv, 0_action.csv with 0_state.csv, and actions/0.csv with states/0.csv."""
    roles = {file: role for file in files if format_of(file) in TABULAR_READERS and (role := _role(file))}
    actions: dict[tuple[Path, str], list[Path]] = {}
    for file, (is_action, episode) in roles.items():
        if is_action:
            actions.setdefault(episode, []).append(file)
    partners: dict[Path, list[Path]] = {own[0]: [] for own in actions.values() if len(own) == 1}
    for file, (is_action, episode) in roles.items():
        own = actions.get(episode) or actions.get((file.parent, ""), [])
        if not is_action and len(own) == 1 and not has_actions(file):
            partners[own[0]].append(file)
    paired = {file for tables in partners.values() for file in tables}
    if not paired:
        return list(map(Source, files))
    return [Source(file, tuple(partners[file]) if file in partners else None) for file in files if file not in paired]


def _role(file: Path) -> tuple[bool, tuple[Path, str]] | None:
    """Whether a file is named for actions or for states, and the rest of its path, which names its episode."""
    stem = _stem(file)
    if role := _ROLE.search(stem):
        return bool(role["action"]), (file.parent, _ROLE.sub("", stem).strip("_-. "))
    if role := _ROLE.fullmatch(file.parent.name.lower()):
        return bool(role["action"]), (file.parent.parent, stem)
    return None


def _stem(file: Path) -> str:
    return uncompressed_name(file).rpartition(".")[0]


def read_source(
    source: Source, encoding: str | None, actions: Sequence[str], limit: int | None, notes: Notes
) -> Recordings:
    """Yield the recordings of a source. Paired tables become the keys "action" and "state"."""

    def read(path: Path, patterns: Sequence[str]) -> Recordings:
        with blame_file(path):
            yield from read_recordings(path, encoding, patterns, limit, notes)

    if source.state_tables is None:
        yield from read_recordings(source.path, encoding, actions, limit, notes)
        return
    files = (source.path, *source.state_tables)
    for own, *others in zip_longest(read(source.path, actions), *(read(file, ()) for file in files[1:])):
        tables = [own, *others]
        if not all(tables) or len({t.name.removeprefix(str(f)) for t, f in zip(tables, files, strict=True)}) > 1:
            raise InputError(f"{' and '.join(map(str, files))} do not hold the same episodes in the same order.")
        series = dict(own.series) if keys.match_layout(own, keys.ACTIONS) else _as_one_key(own, "action")
        metadata, frames = dict(own.metadata), dict(own.frames)
        for file, table in zip(source.state_tables, others, strict=True):
            key = "state" if len(others) == 1 else f"state.{_state_name(file)}"
            if key in series:
                notes.warn(
                    f"table(s) of states are not used, as another has the same key, {key!r}. Numbers in the names of "
                    "files count episodes, so tell the tables apart by words, as in left_state.csv and right_state.csv."
                )
            series = _as_one_key(table, key) | series
            metadata = {**table.metadata, **metadata}
            frames = {**table.frames, **frames}
        yield replace(own, series=series, metadata=metadata, frames=frames, is_corrected=True)


def _state_name(file: Path) -> str:
    """The name of one of several state tables, which is the same in every episode."""
    return re.sub(r"\d+", "", _stem(file) if _ROLE.search(_stem(file)) else file.parent.name).strip("_-. ")


def _as_one_key(table: Recording, key: str) -> dict[str, Series]:
    """The series of a table, with its signals joined as the columns of `key`."""
    signals = [name for name in keys.signals(table) if not is_description(name)]
    if not signals:
        raise InputError(f"{table.name} holds no numbers to read as the {key}. Repair it, or remove it.")
    names = []
    for name in signals:
        width = table.series[name].width
        names += [name] if width == 1 else [f"{name}.{index}" for index in range(width)]
    stored_names = None if all(map(_UNNAMED_COLUMN.fullmatch, names)) else tuple(names)
    shape = table.series[signals[0]].shape[0], len(names)
    rest = {name: series for name, series in table.series.items() if name not in signals}
    return rest | {key: Series(shape, partial(_read_joined, table, signals), names=stored_names)}


def _read_joined(table: Recording, signals: list[str]) -> Any:
    return np.hstack([read_numbers(table, name) for name in signals])
