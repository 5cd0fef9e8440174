"""From the settings file and the flags of a command line to a `TrainConfig`, for `train` and `data`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.cli.train_flags import is_data_file
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import to_dict
from tokenloom.sources.io.walk import absolute_path, as_paths
from tokenloom.storage.run_folder import RunFolder, is_store


def given_settings(arguments: object) -> dict[str, Any]:
    """The settings among a command's arguments that were given as flags."""
    return {name: value for name, value in to_dict(arguments).items() if name in TrainConfig.__annotations__}


def read_config(file: str | None, changes: dict[str, Any]) -> TrainConfig:
    """Apply the flags to the settings file. With no file and no data, apply them to the stored settings of the run."""
    if file:
        require(not is_data_file(file), f"{file} stands where a settings file does. Give data as --data.path {file}.")
        return TrainConfig.from_toml(file).override(changes)
    if (path := changes["data"].get("path")) is None:
        return _stored_settings(changes).override(changes)
    return _with_moved_store(path, changes) or _with_retention(changes.get("out")).override(changes)


def _with_retention(out: str | None) -> TrainConfig:
    """The defaults, but with the retention of the run in `out`. A flag that is left out must not delete checkpoints."""
    from tokenloom.trainer.setup.resume import settings_to_continue

    stored = settings_to_continue(out, None).checkpoint
    return TrainConfig().override({"checkpoint.keep": stored.keep, "checkpoint.keep_every": stored.keep_every})


def _with_moved_store(path: str | list[str], changes: dict[str, Any]) -> TrainConfig | None:
    """The run's stored settings, if --data.path only tells it a new place of its token store."""
    store = absolute_path(as_paths(path)[0])
    config = _stored_settings(changes | {"resume_from": None}) if is_store(store) else TrainConfig()
    places = {place for source in config.data.sources for place in source.paths}
    if not places or len(as_paths(path)) > 1 or places == {str(store)}:
        return None
    if config.data.mix and len(places) == 1:  # The run keeps its own weights of the store's sources.
        others = {name: value for name, value in changes["data"].items() if name != "path"}
        return replace(config, data=config.data.map_paths(lambda _: str(store))).override(changes | {"data": others})
    return config.override(changes)


def _stored_settings(changes: dict[str, Any]) -> TrainConfig:
    """Those of the run in --out or in its mirror, whichever are the later, or else of the run to branch from."""
    from tokenloom.trainer.setup.mirror import mirrored_settings
    from tokenloom.trainer.setup.resume import settings_to_continue

    out, parent = changes.get("out"), changes.get("resume_from")
    folder = RunFolder(Path(out).expanduser()) if out else None
    own = settings_to_continue(out, None)
    is_run = own != TrainConfig()
    url = changes.get("checkpoint", {}).get("mirror", own.checkpoint.mirror)
    if url and (mirrored := mirrored_settings(url, folder if is_run else None, bool(parent))):
        return mirrored.override({"checkpoint.mirror": url})
    if is_run:
        return own
    return settings_to_continue(None, parent).override({"checkpoint.mirror": None})  # A mirror holds one run.
