"""Rewriting the words of a command line that holds the settings of `train`, before they are parsed."""

import itertools
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tokenloom.cli.settings import is_boolean_flag
from tokenloom.config.other_trainers import refuse_foreign_names
from tokenloom.config.train import TrainConfig
from tokenloom.core.charset import MAX_SMALL_BYTES
from tokenloom.core.errors import require
from tokenloom.core.settings import normalize_key
from tokenloom.storage.run_folder import is_run

_PATH_FLAGS = ("--data.path", "--data.validation-path", "--data.validation_path")


def preprocess_settings(words: Sequence[str]) -> list[str]:
    """Refuse other trainers' flags with our names for them, and give each bare boolean flag the value true."""
    refuse_foreign_names(word.partition("=")[0] for word in words if word.startswith("--"))
    rewritten = []
    for word, following in itertools.pairwise([*_with_paths_apart(words), ""]):
        # tyro's optional values would swallow CONFIG.toml. A plain word such as "false" is a value, and a path is not.
        is_bare = is_boolean_flag(TrainConfig, word) and not following.isalnum()
        rewritten.append(f"{word}=true" if is_bare else word)
    return rewritten


def is_data_file(word: str) -> bool:
    from tokenloom.sources.io.readers import format_suffix
    from tokenloom.sources.text.files import SUFFIXES

    return not word.startswith("-") and format_suffix(Path(word)) in SUFFIXES


def _with_paths_apart(words: Sequence[str]) -> list[str]:
    """A flag of paths takes every word up to the next flag, so the positional ones among them go before the flags."""
    starts = [index for index, word in enumerate(words) if word.startswith("-")]
    positional = list(words[: min(starts, default=len(words))])
    flags: list[str] = []
    for start, stop in itertools.pairwise([*starts, len(words)]):
        flag, has_value, value = words[start].partition("=")
        if flag not in _PATH_FLAGS or value.startswith("-"):
            flags += words[start:stop]
            continue
        paths = [value, *words[start + 1 : stop]] if has_value else list(words[start + 1 : stop])
        require(paths, f"{flag} needs a file, a folder or a glob after it.")
        settings = [paths.pop()] if paths[1:] and _ends_in_settings(paths) else []
        is_action = paths[1:] in (["show"], ["prepare"]) and not Path(paths[1]).exists()  # Of `tokenloom data`.
        action = [paths.pop()] if is_action else []
        positional += [*action, *settings]
        flags += [flag, *(_bare_star(paths) or paths)]
    return [*positional, *flags]


def _ends_in_settings(words: Sequence[str]) -> bool:
    """Whether the last word is a settings file. That may have any name, and a folder of code has other TOML files."""
    last, keys = Path(words[-1]), set()
    with suppress(OSError, ValueError, RecursionError):
        if last.is_file() and not is_data_file(words[-1]) and last.stat().st_size <= MAX_SMALL_BYTES:
            keys = set(map(normalize_key, tomllib.loads(last.read_text("utf-8-sig"))))
    if last.is_fifo() or keys & set(TrainConfig.__annotations__):
        return True
    return last.suffix.lower() == ".toml" and not (keys and _bare_star(words))


def _bare_star(words: Sequence[str]) -> list[str]:
    """FOLDER/*, if a shell has made these words of it, and stray files among them would now count as named."""
    paths = [Path(word) for word in words]
    strays = [path for path in paths if path.is_file() and not is_data_file(str(path))]
    if not strays or len({path.suffix for path in paths}) == 1:  # One suffix is likelier to come of FOLDER/*.py.
        return []
    folder = strays[0].parent
    differing = {entry for entry in folder.iterdir() if not entry.name.startswith(".")} ^ set(paths)
    return [str(folder / "*")] if all(map(is_run, differing)) else []  # The first launch may have added its run.
