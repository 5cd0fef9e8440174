"""From the settings file and the flags of a command line to a `TrainConfig`, for `train` and `data show`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenloom.cli.settings import is_boolean_flag
from tokenloom.config.other_trainers import refuse_foreign_names
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import to_dict


def preprocess_settings(words: Sequence[str]) -> list[str]:
    """Refuse other trainers' flags with our names for them, and give each bare boolean flag the value true."""
    refuse_foreign_names(word.partition("=")[0] for word in words if word.startswith("--"))
    for flag, *paths in zip(words, words[1:], words[2:], strict=False):
        is_several = flag == "--data.path" and _is_data_file(paths[1])
        require(not is_several, "--data.path takes one file, folder or glob. Put a glob in quotes, as in 'data/*.txt'.")
    rewritten = []
    for word, following in itertools.pairwise([*words, ""]):
        # tyro's optional values would swallow CONFIG.toml. A plain word such as "false" is a value, and a path is not.
        is_bare = is_boolean_flag(TrainConfig, word) and not following.isalnum()
        rewritten.append(f"{word}=true" if is_bare else word)
    return rewritten


def given_settings(arguments: object) -> dict[str, Any]:
    """The settings among a command's arguments that were given as flags."""
    return {name: value for name, value in to_dict(arguments).items() if name in TrainConfig.__annotations__}


def read_config(file: str | None, changes: dict[str, Any]) -> TrainConfig:
    """Apply the flags to the settings file. With no file and no data, apply them to the stored settings of the run."""
    if file:
        require(not _is_data_file(file), f"{file} stands where a settings file does. Give data as --data.path {file}.")
        return TrainConfig.from_toml(file).override(changes)
    if "path" in changes["data"]:
        return TrainConfig().override(changes)
    from tokenloom.trainer.setup.resume import settings_to_continue

    return settings_to_continue(changes.get("out"), changes.get("resume_from")).override(changes)


def _is_data_file(word: str) -> bool:
    from tokenloom.sources.io.readers import format_suffix
    from tokenloom.sources.text.files import SUFFIXES

    return not word.startswith("-") and format_suffix(Path(word)) in SUFFIXES
