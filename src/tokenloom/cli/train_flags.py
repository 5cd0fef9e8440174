"""Rewriting the words of a command line that holds the settings of `train`, before they are parsed."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from tokenloom.cli.settings import is_boolean_flag
from tokenloom.config.other_trainers import refuse_foreign_names
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require


def preprocess_settings(words: Sequence[str]) -> list[str]:
    """Refuse other trainers' flags with our names for them, and give each bare boolean flag the value true."""
    refuse_foreign_names(word.partition("=")[0] for word in words if word.startswith("--"))
    for flag, *paths in zip(words, words[1:], words[2:], strict=False):
        is_several = flag == "--data.path" and is_data_file(paths[1])
        require(not is_several, "--data.path takes one file, folder or glob. Put a glob in quotes, as in 'data/*.txt'.")
    rewritten = []
    for word, following in itertools.pairwise([*words, ""]):
        # tyro's optional values would swallow CONFIG.toml. A plain word such as "false" is a value, and a path is not.
        is_bare = is_boolean_flag(TrainConfig, word) and not following.isalnum()
        rewritten.append(f"{word}=true" if is_bare else word)
    return rewritten


def is_data_file(word: str) -> bool:
    from tokenloom.sources.io.readers import format_suffix
    from tokenloom.sources.text.files import SUFFIXES

    return not word.startswith("-") and format_suffix(Path(word)) in SUFFIXES
