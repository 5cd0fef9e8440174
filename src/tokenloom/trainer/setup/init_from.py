"""What a run takes over from the model that it starts or goes on from. Settings that contradict it are refused."""

import logging
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint.locate import Located, Origin, locate_base
from tokenloom.checkpoint.model_folder import LoraRecord
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.resume_rules import OnResume, on_resume
from tokenloom.core.settings import fill, to_dict
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import get_family

log = logging.getLogger(__name__)


def with_architecture(initial: Located, config: TrainConfig) -> TrainConfig:
    """Fill in the model that `--init` loads into. Its context and its dropout may differ from the original's."""
    if initial.folder is None:
        log.warning("%s holds weights alone. They are only of use with the tokenizer that trained them.", config.init)
        return config
    original = initial.folder.settings
    if initial.lora:
        initial.check_size(original)
    inherited = {name: value for name, value in vars(original).items() if value is not None and name != "context"}
    if original.kind and get_family(original.kind).has_position_limit:
        inherited["max_context"] = original.positions  # The limit stays, however short the new examples are.
    for name, value in vars(config.model).items():
        agrees = value in (None, inherited.get(name, value)) or on_resume(ModelConfig, name) is OnResume.FIXED
        require(agrees, f"model.{name} is {value}, but {config.init} has {inherited.get(name)}. Leave it out.")
    init = initial.folder.name if isinstance(initial.folder, Pretrained) else config.init  # With a Hub model's commit.
    return replace(config, init=init, model=fill(config.model, **inherited))


def lora_record(
    config: TrainConfig, initial: Located | None, origin: Origin | None, tokens: tuple[int, ...]
) -> LoraRecord | None:
    """The run's LoRA: a new one on the model of `--init`, or that of the checkpoint which it goes on from."""
    if initial:
        return (
            LoraRecord(initial.address, initial.fingerprint, to_dict(config.lora), tokens) if config.lora.rank else None
        )
    if origin is None:
        require(not config.lora.rank, "LoRA adapts a trained model. Give that as --init.")
        return None
    stored = origin.lora
    same = stored.config == config.lora if stored else not config.lora.rank
    require(same, f"{origin.path} was trained with other lora settings. Undo that, or start from it with --init.")
    if not stored:
        return None
    try:
        base = locate_base(stored)
    except InputError:
        if not config.init or not Path(config.init).expanduser().exists():
            raise
        base = locate_base(stored, config.init)
    return replace(stored, base=base.address)
