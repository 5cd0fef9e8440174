"""From the settings file and the flags of a command line to a `TrainConfig`, for `train` and `data`."""

from typing import Any

from tokenloom.cli.train_flags import is_data_file
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import to_dict


def given_settings(arguments: object) -> dict[str, Any]:
    """The settings among a command's arguments that were given as flags."""
    return {name: value for name, value in to_dict(arguments).items() if name in TrainConfig.__annotations__}


def read_config(file: str | None, changes: dict[str, Any]) -> TrainConfig:
    """Apply the flags to the settings file. With no file and no data, apply them to the stored settings of the run."""
    if file:
        require(not is_data_file(file), f"{file} stands where a settings file does. Give data as --data.path {file}.")
        return TrainConfig.from_toml(file).override(changes)
    if "path" in changes["data"]:
        return TrainConfig().override(changes)
    from tokenloom.trainer.setup.resume import settings_to_continue

    return settings_to_continue(changes.get("out"), changes.get("resume_from")).override(changes)
