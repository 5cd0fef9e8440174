"""Storing a run's settings, and comparing them with those of a later launch by each field's resume rule."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError
from tokenloom.core.resume_rules import OnResume, is_automatic, on_resume
from tokenloom.core.settings import fill, flatten, from_dict, to_dict
from tokenloom.data.config import DataConfig, SourceConfig
from tokenloom.sources.io.hub_names import hub_name
from tokenloom.sources.io.walk import as_paths


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    @property
    def rule(self) -> OnResume:
        return on_resume(TrainConfig, self.key)

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"


def storable(config: TrainConfig) -> TrainConfig:
    """The settings without those that belong to one launch."""
    keys = [key for key in flatten(to_dict(config)) if on_resume(TrainConfig, key) is OnResume.PER_LAUNCH]
    return config.override(dict.fromkeys(keys))


def stored_config(checkpoint: Checkpoint) -> TrainConfig:
    if (state := trainer_state(checkpoint)) is None:
        raise InputError(f"{checkpoint.path} was not saved by a tokenloom run. Try --init.")
    return as_stored(from_dict(TrainConfig, state.config))


def as_stored(config: TrainConfig) -> TrainConfig:
    """The settings of an existing run. Those that are newer than the run take the values that it ran with."""
    loop = fill(config.train, kernels="onednn", recipe="classic", base_dtype="float32" if config.lora.rank else None)
    optimizer = config.optimizer.with_classic_defaults()
    if config.lora.rank and optimizer.lr:  # LoRA once stored muon, and ran AdamW. An unchosen rate depends on the kind.
        optimizer = replace(optimizer, kind="adamw")
    return replace(config, data=config.data.as_stored(), train=loop, optimizer=optimizer)


def without_older_packing(given: TrainConfig) -> TrainConfig:
    """An older run's config.toml has the packing "windows" even for chats, which a user may not ask for."""
    is_resolved = given.threads and given.data.kind and given.train.micro_batch_size
    if is_resolved and given.data.add_bos is None and given.data.packing == "windows":
        return replace(given, data=replace(given.data, packing=None))
    return given


def inherit(given: TrainConfig, stored: TrainConfig) -> TrainConfig:
    """`given`, with the stored value of each automatic setting that it leaves out."""
    automatic = {key: value for key, value in flatten(to_dict(stored)).items() if is_automatic(TrainConfig, key)}
    if given.optimizer.kind not in (None, stored.optimizer.kind) and not stored.lora.rank:
        del automatic["optimizer.lr"]
    if given.schedule.kind != stored.schedule.kind:
        automatic.pop("schedule.decay_share", None)
    if given.tokenizer.path or given.tokenizer.kind not in (None, stored.tokenizer.kind):
        chosen = ("tokenizer.kind", "tokenizer.vocab_size", "tokenizer.split", "tokenizer.path", "tokenizer.eot_token")
        automatic = {key: value for key, value in automatic.items() if key not in chosen}
    if given.init and str(stored.init).startswith(f"{given.init.partition('@')[0]}@"):
        given = replace(given, init=stored.init)  # It names the commit of the Hub model that the run began from.
    given = replace(given, data=_with_stored_commits(given.data, stored.data))
    # An empty list is how a list is left out. So a limit of a robot stays until another is given.
    stated = {key: value for key, value in flatten(to_dict(given)).items() if value != [] or key not in automatic}
    return TrainConfig().override(automatic).override(stated)


def _with_stored_commits(given: DataConfig, stored: DataConfig) -> DataConfig:
    """A Hub data set that is named as before stays at the commit that the run began with."""
    paths = [path for source in stored.sources for path in (*source.paths, *as_paths(source.validation_path))]
    pinned = {path.rpartition("@")[0]: path for path in paths if hub_name(path)}
    return given.map_paths(lambda path: pinned.get(path, path))


def changes(old: TrainConfig, new: TrainConfig, steps: float = math.inf) -> list[Change]:
    """Each setting that differs, other than where the run and its data lie, and a mixture's weights after `steps`."""
    before, after = _without_paths(old, steps), _without_paths(new, steps)
    keys = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    return [Change(key, before.get(key, "unset"), after.get(key, "unset")) for key in keys]


def breaking_changes(old: TrainConfig, new: TrainConfig, step: int) -> list[Change]:
    """The changes that a resume after `step` refuses, because they would change the weights."""
    return [change for change in changes(old, new, step) if change.rule in (OnResume.FIXED, OnResume.PERMANENT)]


def _without_paths(config: TrainConfig, steps: float) -> dict[str, Any]:
    """Of a mixture only the weights count. What its sources hold is compared by fingerprint."""
    weights = [_weights_in(source, steps) for source in config.data.mix]
    return flatten(to_dict(config)) | {"out": None, "data.path": None, "data.mix": weights}


def _weights_in(source: SourceConfig, steps: float) -> str:
    later = [f"{change.weight} after step {change.step}" for change in source.weight_changes if change.step < steps]
    return ", then ".join([f"weight {source.weight}", *later])
