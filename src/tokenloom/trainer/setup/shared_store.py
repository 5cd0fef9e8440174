"""The settings of a run on a shared store. Those that shaped the store come from it, and cannot be changed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.config.stored import as_stored, without_older_packing
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.resume_rules import OnResume, on_resume
from tokenloom.core.settings import flatten, from_dict, to_dict
from tokenloom.data.config import SourceConfig
from tokenloom.data.shared import open_shared, stored_data, stored_settings, stores_of
from tokenloom.data.store import Store
from tokenloom.storage.run_folder import RunFolder
from tokenloom.trainer.setup.paths import with_absolute_paths

log = logging.getLogger(__name__)

SECTIONS = ("data", "tokenizer", "robot", "policy", "vision")
"""The sections of the settings that a prepared store keeps."""
# These are applied as the store is read, so each run may choose its own, as it may those that are free to change.
_RUN_KEYS = ("data.packing", "policy.noise", "vision.jitter", "vision.state_dropout", "vision.encoder_lr")
# The task compares the tokenizer that these describe with the store's own.
_TOKENIZER_KEYS = ("tokenizer.path", "tokenizer.eot_token", "tokenizer.chat_template", "tokenizer.template_arguments")
# These describe files that the run never opens, or a fit that --init stands in for.
_CHECKED_ONLY = ("data.validation_path", "tokenizer.kind", "tokenizer.vocab_size", "tokenizer.split")
_SOURCE_CHOICES = ("path", "name", "weight", "weight_changes")


def with_prepared_settings(given: TrainConfig, config: TrainConfig, own: Checkpoint | None) -> TrainConfig:
    """`config` as it is, unless it names a store.

    `config` is what was `given`, with the stored settings of a run that goes on. `own` is that run's own checkpoint.
    """
    _refuse_moved(config, own)
    if (shared := open_shared(config.data)) is None:
        return config
    stores = stores_of(shared)
    prepared = [_shaping(as_stored(without_older_packing(from_dict(TrainConfig, stored_settings(s))))) for s in stores]
    if shared.tokenizer:
        prepared[0]["tokenizer.kind"] = shared.tokenizer.kind
    asked = _shaping(
        with_absolute_paths(replace(given, data=replace(given.data, path=None, mix=())), RunFolder(Path()))
    )
    for key, value in asked.items():
        if not _is_free(key) and value not in (each.get(key) for each in prepared):
            raise _refusal(stores[0], key, prepared[0].get(key), value)
    kept = {*asked, *_CHECKED_ONLY, *filter(_is_free, _shaping(config))}
    inherited = {key: value for key, value in prepared[0].items() if key not in kept}
    config = config.override(inherited | {"data.validation_path": None})
    return replace(config, data=replace(config.data, **_sources(config, shared)))


def _is_free(key: str) -> bool:
    return key in _RUN_KEYS or on_resume(TrainConfig, key) is OnResume.FREE


def _shaping(config: TrainConfig) -> dict[str, Any]:
    """The settings of `SECTIONS` that are set, apart from the sources and those that the task compares itself."""
    values, unset = (
        flatten({name: to_dict(getattr(each, name)) for name in SECTIONS}) for each in (config, TrainConfig())
    )
    left_out = ("data.path", "data.mix", *_TOKENIZER_KEYS)
    return {key: value for key, value in values.items() if key not in left_out and value != unset.get(key)}


def _sources(given: TrainConfig, shared: Store) -> dict[str, Any]:
    """The run's `data.mix`: the user's entries, or else those that the store was prepared from, if it was a mixture."""
    if given.data.mix:
        return {"mix": tuple(_with_stored(source, *shared.place(n)) for n, source in enumerate(given.data.mix))}
    data = stored_data(shared)
    if not data.mix:
        return {}
    named = list(zip(data.source_names, data.mix, strict=True))
    weights = ", ".join(f"{name} {source.weight:g}" for name, source in named)
    log.info("The store's sources have the weights that it was prepared with: %s.", weights)
    mix = tuple(replace(source, path=str(shared.folder), name=name, validation_path=None) for name, source in named)
    return {"path": None, "mix": mix}


def _with_stored(source: SourceConfig, store: Store, number: int) -> SourceConfig:
    """An entry of `data.mix`, with the settings that its source was read with."""
    data = stored_data(store)
    stored = (data.mix or data.sources)[number]
    known = to_dict(data.sources[number])
    for key, value in to_dict(source).items():
        # A robot's limits may change, and the task compares the rest with the store's.
        if value and key not in (*_SOURCE_CHOICES, "robot") and value != known.get(key):
            raise _refusal(store, f"the {key} of a source", known.get(key), value)
    choices = {name: getattr(source, name) for name in _SOURCE_CHOICES}
    return replace(stored, **choices, robot=source.robot or stored.robot, validation_path=None)


def _refusal(store: Store, key: str, stored: object, asked: object) -> InputError:
    return InputError(
        f"The token store {store.folder} was prepared with {key} {'unset' if stored is None else stored}, and this run "
        f"asks for {asked}. Leave that out, or prepare another store with it."
    )


def _refuse_moved(given: TrainConfig, own: Checkpoint | None) -> None:
    stores: Sequence[str] = state.data.stores if (state := trainer_state(own)) else ()
    for path in (Path(path).absolute() for source in given.data.sources for path in source.paths):
        require(
            str(path) not in stores or path.exists(),
            f"This run trains on the token store {path}, which has moved or is gone. Give its new place as --data.path "
            "or in data.mix, or write it again with the same `tokenloom data prepare`. The run's model loads "
            "without it.",
        )
