"""The paths in a run's settings, as the run stores them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.config.train import TrainConfig
from tokenloom.storage.run_folder import RunFolder


def with_absolute_paths(config: TrainConfig, folder: RunFolder) -> TrainConfig:
    """Absolute paths let the stored settings resume the run from any working folder."""
    data, template = config.data, config.tokenizer.chat_template
    mix = tuple(replace(each, **_absolute(each, "path", "validation_path")) for each in data.mix)
    config = replace(config, data=replace(data, mix=mix, **_absolute(data, "path", "validation_path")))
    if template != "default":
        config = replace(config, tokenizer=replace(config.tokenizer, **_absolute(config.tokenizer, "chat_template")))
    return replace(config, out=str(folder.path))


def _absolute(settings: object, *names: str) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in names}
    return {
        name: tuple(map(_stored_path, value)) if isinstance(value, tuple) else _stored_path(value)
        for name, value in values.items()
        if value
    }


def _stored_path(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111 (pathlib raises on a name like "~$a.txt")
