"""Exporting a `model/` folder as it is stored: alone, or inside a folder for LeRobot."""

import shutil
from pathlib import Path

from tokenloom.checkpoint.format import MODEL_RECORD, VERSION
from tokenloom.checkpoint.locate import Located
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.rules import StrPath
from tokenloom.core.errors import InputError
from tokenloom.inference.export.writing import writing
from tokenloom.storage.records import read_record, write_record


def export_for_lerobot(path: StrPath, found: Located, target: Path) -> None:
    model = found.folder
    if not isinstance(model, ModelFolder) or "policy" not in model.assets:
        raise InputError(f"{path} is not a robot policy, so LeRobot cannot run it. Export it with --format hf.")
    from tokenloom.inference.policy.lerobot_folder import MODEL, write_lerobot_files  # It imports the codec.

    with writing(target) as folder:
        folder.mkdir()
        write_lerobot_files(folder, model)
        copy_model(model, folder / MODEL)


def copy_model(model: ModelFolder, copy: Path) -> None:
    try:
        shutil.copytree(model.path, copy)
    except shutil.Error as errors:  # It lists the source, the copy and the cause for each file that failed.
        raise OSError(errors.args[0][0][-1]) from errors
    _update_assets(model, copy)


def _update_assets(model: ModelFolder, copy: Path) -> None:
    """A policy takes along the limits that its run has now, which may be newer than its checkpoint."""
    if "policy" not in model.assets:
        return
    from tokenloom.inference.policy.acting import current_processor  # It imports the codec, which is slow to load.
    from tokenloom.robot.processor import Processor

    current = current_processor(model)
    if current.acting != Processor.read(model.path, model.assets["policy"]).acting:
        record = read_record(copy / MODEL_RECORD, "model", VERSION)
        write_record(copy / MODEL_RECORD, "model", VERSION, record | {"policy": record["policy"] | current.acting})
