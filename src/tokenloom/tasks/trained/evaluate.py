"""`evaluate`: the loss of a stored model on its whole validation split, or on other files."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import announce_choice, locate
from tokenloom.checkpoint.recovery import run_settings
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.config.stored import stored_config
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.registry import TASKS
from tokenloom.data.config import DataConfig
from tokenloom.data.shared import data_section, open_shared
from tokenloom.data.store import Split, Store
from tokenloom.models.build import OwnNetwork, pick_device
from tokenloom.models.config import Dtype
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.sources.io.walk import Paths, as_paths
from tokenloom.storage.run_folder import STORE_RECORD, RunFolder, is_run
from tokenloom.tasks.base import Evaluation, Overrides
from tokenloom.tasks.select import detect_kind, get_task, kind_of_model
from tokenloom.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@retry_if_pruned
def evaluate(
    path: StrPath,
    data: Paths | None = None,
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
    dtype: Dtype | None = None,
) -> Evaluation:
    """Score every token once, in windows that do not overlap, in float32 unless `dtype` names another.

    `data` is what `data.path` takes; by default, the run's validation split is used. `rule` picks
    among a run's checkpoints; by default its `checkpoint.test` does. `model` and `tokenizer` are your own, as `load`
    takes them. `actions`, `states` and `cameras` name a robot's keys, where they differ from the training data's.
    `corrected_images` says of `data` what it says of a client in `load`.
    """
    require(data or not (actions or states), "--data.actions and --data.states describe the files of --data.path.")
    require(data or not (cameras or corrected_images), "--data.cameras and --corrected-images are for --data.path.")
    vision = VisionConfig(rotate=(0,), flip=("none",), channels=("rgb",)) if corrected_images else VisionConfig()
    found, where = locate(path, rule, "test"), pick_device(device)
    announce_choice(found, "Scoring")
    trained = (
        stored_config(found.checkpoint).data if found.checkpoint and trainer_state(found.checkpoint) else DataConfig()
    )
    # The files are read as the training data was, but all of them are scored.
    source = replace(trained, path=as_paths(data) or None, mix=(), validation=0.0, validation_path=None)
    source = replace(source, split_files=False, exclude=None, skip_bad_records=False, encoding=encoding)
    source = replace(source, episodes=(), exclude_episodes=(), validation_episodes=(), only_successes=False)
    if column:
        source = replace(source, prompt_column=None, answer_column=None, rejected_column=None)
    source = replace(source, actions=_keys(actions) or source.actions, states=_keys(states) or source.states)
    source = replace(source, column=column, cameras=_keys(cameras) or None).with_defaults()
    own_kind = kind_of_model(found.folder)
    require(not dtype or "dtype" in get_task(own_kind).load_options, f"{path} is a robot policy, and takes no dtype.")
    kinds = [kind for kind in TASKS if get_task(kind).asset == get_task(own_kind).asset]  # Those that fit the model.
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as scratch:
        folder = Path(scratch, "data")
        split: Split = "train" if data else "validation"
        if not data:
            store, named = _own_store(found.checkpoint, kinds)
            kind = store.kind
            folder = store.folder
            source = replace(source, path=named.path, mix=named.mix)
        elif shared := open_shared(source):
            require(shared.kind in kinds, f"{shared.folder} holds {shared.kind} data, which this model cannot score.")
            kind = shared.kind
            split = "validation" if shared.count("validation", "tokens") else "train"
            log.info("Scoring the %s split of the token store.", split)
        else:
            kind = detect_kind(TrainConfig(data=source), kinds, own_kind)
        if trained.kind not in (None, kind):  # The packing of a run on chats says nothing about text.
            source = replace(source, packing=None)
        task = get_task(kind)(
            TrainConfig(data=replace(source, kind=kind), vision=vision),
            Overrides(model=model, tokenizer=tokenizer),
            folder,
            dtype=dtype,
        )
        return task.evaluate(found, where, split)


def _keys(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _own_store(checkpoint: Checkpoint | None, kinds: list[str]) -> tuple[Store, DataConfig]:
    """The store that the checkpoint was trained on, and the settings that name it if it is shared."""
    if checkpoint and (state := trainer_state(checkpoint)):
        for store, named in _candidates(checkpoint):
            if store and store.fingerprint == state.data.fingerprint and store.kind in kinds:
                require(store.count("validation", "tokens"), "This run held nothing out. Give --data.path.")
                return store, named
        require(
            not state.data.stores,
            f"This model was trained on the token store {', '.join(state.data.stores)}, which has moved or changed. "
            "Give its new place, or other data to score, as --data.path.",
        )
    raise InputError("This model's validation split is not beside it. Give the data to score as --data.path.")


def _candidates(checkpoint: Checkpoint) -> Iterator[tuple[Store | None, DataConfig]]:
    """The stores of the run folder around the checkpoint and of those further out, then the shared ones."""
    runs = list(map(RunFolder, checkpoint.path.absolute().parents))
    yield from ((Store.open(run.store), DataConfig()) for run in runs if (run.store / STORE_RECORD).is_file())
    for data in [
        stored_config(checkpoint).data,
        *(data_section(run_settings(run)) for run in runs if is_run(run.path)),
    ]:
        yield open_shared(data), data
