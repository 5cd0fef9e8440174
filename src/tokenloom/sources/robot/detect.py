"""Find the sources of episodes under a path, and tell from their first records whether they are robot data."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

from tokenloom.core.errors import InputError
from tokenloom.sources.io.fields import normalize_name
from tokenloom.sources.io.hub_names import hub_name
from tokenloom.sources.io.hub_sets import is_lerobot
from tokenloom.sources.io.notes import Notes
from tokenloom.sources.io.patterns import without_excluded
from tokenloom.sources.io.readers import PLAIN_TEXT_SUFFIXES, format_suffix
from tokenloom.sources.io.streams import blame_file
from tokenloom.sources.io.walk import Paths, as_paths
from tokenloom.sources.robot import keys
from tokenloom.sources.robot.formats import BINARY_READERS, find_sources, format_of
from tokenloom.sources.robot.pairs import Source, pair_tables, read_source
from tokenloom.sources.robot.recording import Recording, is_description, read_numbers
from tokenloom.sources.text.columns import TEXT_COLUMNS

T = TypeVar("T")

_HIDDEN_OR_README = re.compile(r"\.|readme|licen[cs]e", re.IGNORECASE)
_TEXT_OR_CHAT_COLUMNS = TEXT_COLUMNS | {"messages", "conversations", "completion", "response", "answer"}


def list_sources(path: Paths, encoding: str | None, notes: Notes, exclude: Sequence[str] = ()) -> list[Source]:
    """The sources under `path` in natural order, with each table of states joined to its table of actions."""

    def has_actions(file: Path) -> bool:
        return bool(probe(Source(file), has_action_key, 1, encoding))

    files = without_excluded(find_sources(path, notes), path, exclude, notes)
    parquet = [file for file in files if format_of(file) == ".parquet"]
    # Beside episodes in another format, Parquet files without actions are indexes or statistics.
    if 0 < len(parquet) < len(files) and not any(map(has_actions, parquet)):
        notes.warn(f"Parquet file(s) without actions are skipped, such as {parquet[0]}.", len(parquet))
        files = [file for file in files if format_of(file) != ".parquet"]
    return pair_tables(files, has_actions)


def is_robot_data(path: Paths) -> bool:
    """Whether `path` surely holds episodes. Only the first records of the first few files are looked at."""
    if names := list(filter(None, map(hub_name, as_paths(path)))):
        return is_lerobot(names[0])
    with suppress(InputError):
        sources = list_sources(path, None, Notes())
        # A stray array or table does not turn a folder of texts into robot data.
        targets = [target for target in map(Path, as_paths(path)) if not format_of(target)]
        files = (file for target in targets for file in chain([target], target.rglob("*")) if file.is_file())
        visible = (file for file in files if not _HIDDEN_OR_README.match(file.name))
        has_texts = any(format_suffix(file) in PLAIN_TEXT_SUFFIXES for file in visible)
        if all(format_of(source.path) in BINARY_READERS for source in sources) and not has_texts:
            return True
        for source in sources[:5]:
            if probe(source, _is_robot_parquet if format_of(source.path) == ".parquet" else has_action_key, 1):
                return True
        return not has_texts and all(probe(each, keys.is_numeric_table, 20) for each in sources[:5])
    return False


def probe(
    source: Source,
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
        with suppress(InputError), blame_file(source.path):
            for recording in read_source(source, encoding, actions, limit, Notes()):
                return test(recording)
    finally:
        readers.setLevel(level)
    return None


def has_action_key(recording: Recording) -> bool:
    """Whether a recording has a default action key that holds numbers."""
    found = keys.match_layout(recording, keys.ACTIONS)
    width = sum(read_numbers(recording, key).shape[1] for key in found)
    names = {*map(normalize_name, recording.series)}
    if width == 1 and names & _TEXT_OR_CHAT_COLUMNS and not keys.match_layout(recording, keys.STATES):
        return False  # These are texts with a label that is called action.
    # A single column such as "action_count" is not enough.
    return width > 1 or [*map(keys.normalize_key, found)] in (["action"], ["actions"])


def _is_robot_parquet(recording: Recording) -> bool:
    """Parquet is the usual format of text, so one with strings other than a task needs states or action vectors."""
    if not has_action_key(recording):
        return False
    strings = [key for key, series in recording.series.items() if not series.numeric and not is_description(key)]
    if not strings or keys.match_layout(recording, keys.STATES):
        return True
    width = sum(recording.series[key].width for key in keys.match_layout(recording, keys.ACTIONS))
    return width > 1 and _TEXT_OR_CHAT_COLUMNS.isdisjoint(map(normalize_name, strings))
