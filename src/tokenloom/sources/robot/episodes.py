"""Read robot episodes: choose the action and state columns of each recording, load them and account for the rest."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.notes import Notes, log_notes
from tokenloom.sources.io.split_names import TRAIN_ON_ALL, SplitName, splits_by_name
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.io.walk import Paths, as_paths, name_paths
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.align import Pool, align_keys
from tokenloom.sources.robot.detect import has_action_key, is_robot_data, list_sources, probe
from tokenloom.sources.robot.keys import Column, NoActionsError, Selection
from tokenloom.sources.robot.loading import Episode, load_actions, load_episode
from tokenloom.sources.robot.pairs import Source, read_source
from tokenloom.sources.robot.recording import Recording
from tokenloom.sources.robot.time_axis import put_time_first
from tokenloom.sources.robot.unused import note_unused

__all__ = ["Episode", "is_robot_data", "read_episodes", "read_joined_episodes"]

log = logging.getLogger(__name__)


def read_episodes(
    path: Paths,
    *,
    actions: Sequence[str] = (),
    states: Sequence[str] | None = (),
    encoding: str | None = None,
) -> Iterator[Episode]:
    """Stream the episodes of a file, a folder or a glob, or of several, in natural order.

    `actions` and `states` are keys, columns or glob patterns of them, joined in order; `()` finds the default
    ones, and `states=None` reads none. Raises `InputError` on reaching a broken file or value.
    What was left out or changed is logged after the last episode.
    """
    actions = [actions] if isinstance(actions, str) else actions
    states = [states] if isinstance(states, str) else states
    paths, notes = as_paths(path), Notes()  # `Path.glob` gives an iterator, which can be read only once.
    for _, episode in _read_sources(list_sources(paths, encoding, notes), actions, states, encoding, notes):
        yield episode
    log_notes([notes.summary()], [name_paths(paths)])


def read_joined_episodes(
    paths: Sequence[Paths],
    actions: Sequence[str],
    states: Sequence[str],
    encoding: str | None,
    notes: Notes,
    *,
    by_content: bool,
    split_files: bool,
    exclude: Sequence[str] = (),
) -> Iterator[Episode]:
    """The episodes of several paths, with the same columns. A file that a later path also names belongs to that one.

    With `by_content`, the files of each path are sorted by their first episodes, so that their names do not matter.
    The episodes of later paths are the validation split, and what the first path marks as such is then test data.
    With `split_files`, names such as val.hdf5 and test/ tell the split of the first path's files.
    """
    groups: list[list[Source]] = []
    for path in reversed(paths):
        taken = {source.path.resolve() for group in groups for source in group}
        listed = list_sources(path, encoding, notes, exclude)
        sources = [source for source in listed if source.path.resolve() not in taken]
        require(sources, f"Every file of {name_paths(path)} is in the validation data, so nothing is left to train on.")
        first = sources[0]  # The first by name of the first path decides the order of the columns.
        if by_content and len(sources) > 1:
            sources.sort(key=lambda source: _content_key(source, actions, encoding))
        groups.insert(0, sources)
    named = _named_splits(groups[0], paths[0], notes) if split_files else {}
    validation = {source for group in groups[1:] for source in group}
    sources = [source for group in groups for source in group]
    episodes = _read_sources(sources, actions, states, encoding, notes, None if first is sources[0] else first)
    return (replace(each, split=_split_of(each, source, named, validation)) for source, each in episodes)


def _named_splits(sources: Sequence[Source], paths: Paths, notes: Notes) -> dict[Path, SplitName]:
    splits = splits_by_name([source.path for source in sources], holds_records=lambda _: True, paths=paths)
    for split, count in (("validation", notes.remark), ("test", notes.warn)):
        if files := sorted(file for file in splits if splits[file] == split):
            count(f"file(s), such as {files[0]}, are named as {split} data. {TRAIN_ON_ALL}", len(files))
    return splits


def _split_of(
    episode: Episode, source: Source, named: Mapping[Path, SplitName], validation: set[Source]
) -> SplitName | None:
    if source in validation:
        return "validation"
    by_name = named.get(source.path)
    split = by_name if by_name in ("validation", "test") else episode.split or by_name
    return "test" if validation and split == "validation" else split


def _content_key(source: Source, actions: Sequence[str], encoding: str | None) -> bytes:
    """A hash of the actions of a file's first episode. It is the same whatever the order of their columns."""

    def hash_actions(recording: Recording) -> bytes:
        columns, _ = keys.choose_columns(recording, actions, None, assume_actions=True)
        return hashlib.sha256(np.sort(load_actions(recording, columns)).tobytes()).digest()

    return probe(source, hash_actions, None, encoding, actions) or b""


def _read_sources(
    sources: Sequence[Source],
    actions: Sequence[str],
    states: Sequence[str] | None,
    encoding: str | None,
    notes: Notes,
    leader: Source | None = None,
) -> Iterator[tuple[Source, Episode]]:
    """Named columns are aligned to those of the `leader`, and by default to those of the first source."""
    # If any file has an action key, a table without one is unrelated, and its columns are not assumed to be actions.
    assume_actions = len(sources) == 1 or not any(probe(each, has_action_key, 1, encoding) for each in sources)
    first: tuple[str, Selection] | None = None
    width: int | None = None  # The stored width of the first episode's action array.
    pool = Pool(notes)
    if leader:
        leading = probe(leader, lambda each: _default_episode(each, actions, states), None, encoding, actions)
        if leading:
            pool.lead_with(leading)
    skipped: dict[Path, InputError] = {}
    for source in sources:
        with blame_file(source.path):
            # A source counts as skipped until it yields an episode.
            skipped[source.path] = InputError(f"{source.path} holds no frames. Check the path.")
            for stored in read_source(source, encoding, actions, None, notes):
                try:
                    chosen = keys.choose_columns(stored, actions, states, assume_actions)
                except NoActionsError as error:
                    if source.path not in skipped:
                        raise
                    skipped[source.path] = error
                    break
                skipped.pop(source.path, None)
                recording = put_time_first(stored, chosen, width, notes)
                if recording is not stored:
                    chosen = keys.choose_columns(recording, actions, states, assume_actions)
                if first is None:
                    first = (recording.name, chosen)
                    width = recording.series[keys.action_key(chosen)].width
                    _log_selection(recording, *chosen, named=bool(actions))
                action_columns, state_columns = align_keys(recording.name, chosen, *first)
                episode = pool.add(load_episode(recording, action_columns, state_columns, notes))
                is_corrected = episode.is_corrected or keys.has_corrected_defaults(recording, chosen, actions, states)
                unused = note_unused(recording, (action_columns, state_columns), actions, states, notes)
                yield source, replace(episode, is_corrected=is_corrected, unused=unused)
    if first is None:
        raise next(iter(skipped.values()))
    names = ", ".join(map(str, list(skipped)[:5]))
    notes.warn(f"file(s) without actions are skipped, such as {names}.", len(skipped))


def _default_episode(recording: Recording, actions: Sequence[str], states: Sequence[str] | None) -> Episode | None:
    """The episode of a recording whose columns are named in one array each. Separate keys are aligned otherwise."""
    chosen = keys.choose_columns(recording, actions, states, assume_actions=False)
    return load_episode(recording, *chosen, Notes()) if all(len(dict(each)) <= 1 for each in chosen) else None


def _log_selection(recording: Recording, actions: list[Column], states: list[Column], named: bool) -> None:
    """Log which columns are read."""
    has_actions = named or keys.match_layout(recording, keys.ACTIONS)
    verb = "reading" if has_actions else "nothing is called action, so assuming"
    more = ". --data.actions changes"
    if states:
        more = f", and states from {keys.describe(states)}. --data.actions and --data.states change"
    log.info("%s: %s actions from %s%s that.", recording.name, verb, keys.describe(actions), more)
