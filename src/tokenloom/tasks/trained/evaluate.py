"""`evaluate`: the loss of a stored model on its whole validation split, or on other files."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.config.stored import stored_config
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.registry import TASKS
from tokenloom.data.config import DataConfig
from tokenloom.data.store import Store
from tokenloom.models.build import OwnNetwork, pick_device
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.storage.run_folder import STORE_RECORD, RunFolder
from tokenloom.tasks.base import Evaluation, Overrides
from tokenloom.tasks.select import detect_kind, get_task, kind_of_model
from tokenloom.text.tokenizer import Tokenizer


def evaluate(
    path: StrPath,
    data: StrPath | None = None,
    *,
    column: str | None = None,
    encoding: str | None = None,
    actions: Sequence[str] = (),
    states: Sequence[str] = (),
    cameras: Sequence[str] = (),
    corrected_images: bool = False,
    rule: str | None = None,
    device: str | None = None,
    model: OwnNetwork | None = None,
    tokenizer: Tokenizer | None = None,
) -> Evaluation:
    """Score every token once, in windows that do not overlap, in float32.

    `data` is a file, folder or glob; by default, the run's validation split is used. `rule` picks
    among a run's checkpoints; by default its `checkpoint.test` does. `model` and `tokenizer` are your own, as `load`
    takes them. `actions`, `states` and `cameras` name a robot's keys, where they differ from the training data's.
    `corrected_images` says of `data` what it says of a client in `load`.
    """
    require(data or not (actions or states), "--data.actions and --data.states describe the files of --data.path.")
    require(data or not (cameras or corrected_images), "--data.cameras and --corrected-images are for --data.path.")
    vision = VisionConfig(rotate=(0,), flip=("none",), channels=("rgb",)) if corrected_images else VisionConfig()
    found, where = locate(path, rule, "test"), pick_device(device)
    trained = (
        stored_config(found.checkpoint).data if found.checkpoint and trainer_state(found.checkpoint) else DataConfig()
    )
    # The files are read as the training data was, but all of them are scored.
    source = replace(trained, path=str(data) if data else None, mix=(), validation=0.0, validation_path=None)
    source = replace(source, split_files=False, skip_bad_records=False, encoding=encoding)
    source = replace(source, episodes=(), exclude_episodes=(), validation_episodes=(), only_successes=False)
    if column:
        source = replace(source, prompt_column=None, answer_column=None, rejected_column=None)
    source = replace(source, actions=_keys(actions) or source.actions, states=_keys(states) or source.states)
    source = replace(source, column=column, cameras=_keys(cameras) or None).with_defaults()
    own_kind = kind_of_model(found.folder)
    kinds = [kind for kind in TASKS if get_task(kind).asset == get_task(own_kind).asset]  # Those that fit the model.
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch:
        if data:
            kind, folder = detect_kind(TrainConfig(data=source), kinds, own_kind), Path(scratch, "data")
        else:
            store = _own_store(found.checkpoint, kinds)
            kind, folder = store.kind, store.folder
        task = get_task(kind)(
            TrainConfig(data=replace(source, kind=kind), vision=vision),
            Overrides(model=model, tokenizer=tokenizer),
            folder,
        )
        return task.evaluate(found, where, "train" if data else "validation")


def _keys(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _own_store(checkpoint: Checkpoint | None, kinds: list[str]) -> Store:
    """The store that the checkpoint was trained on, in the run folder around it or in one further out."""
    if checkpoint and (state := trainer_state(checkpoint)):
        for run in map(RunFolder, checkpoint.path.absolute().parents):
            if (run.store / STORE_RECORD).is_file():
                store = Store.open(run.store)
                if store.fingerprint == state.data.fingerprint and store.kind in kinds:
                    require(store.count("validation", "tokens"), "This run held nothing out. Give --data.path.")
                    return store
    raise InputError("This model's validation split is not beside it. Give the data to score as --data.path.")
