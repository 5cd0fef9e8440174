"""What a run takes over from the weights that it starts or goes on from. Settings that deny it are refused."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenloom.checkpoint.locate import Located, Origin, locate_base
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import fill, from_dict, to_dict
from tokenloom.models.config import LoraConfig
from tokenloom.robot.config import may_change
from tokenloom.tasks.overrides import Overrides
from tokenloom.text.files import open_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer, check_eot

if TYPE_CHECKING:
    from tokenloom.robot.processor import Processor

log = logging.getLogger(__name__)


def with_shape(initial: Located, config: TrainConfig) -> TrainConfig:
    """The model that `--init` loads into. Its context and dropout may differ from the original's."""
    if initial.folder is None:
        log.warning("%s holds weights alone. They are only of use with the tokenizer that trained them.", config.init)
        return config
    if initial.lora:
        initial.check_size(initial.folder.settings)
    shape = {name: value for name, value in vars(initial.folder.settings).items() if value is not None}
    if initial.folder.settings.kind == "gpt":  # It goes on attending as far as it could, however short the examples.
        shape["max_context"] = initial.folder.settings.positions
    for name, value in vars(config.model).items():
        free = value is None or name in ("context", "max_context", "dropout") or shape.get(name, value) == value
        require(free, f"model.{name} is {value}, but {config.init} has {shape.get(name)}. Leave it out.")
    shape.pop("context", None)
    return replace(config, model=fill(config.model, **shape))


def lora_record(config: TrainConfig, initial: Located | None, origin: Origin | None) -> dict[str, Any] | None:
    """The adapters' settings, and their base by its name and fingerprint."""
    if initial or origin is None:
        require(initial or not config.lora.rank, "LoRA adapts a trained model. Give that as --init.")
        if not (initial and config.lora.rank):
            return None
        return {"base": initial.address, "fingerprint": initial.fingerprint, "settings": to_dict(config.lora)}
    stored = origin.record.get("lora")
    same = from_dict(LoraConfig, stored["settings"]) == config.lora if stored else not config.lora.rank
    require(same, f"{origin.path} was trained with other lora settings. Undo that, or start from it with --init.")
    if not stored:
        return None
    try:
        base = locate_base(stored)
    except InputError:
        if not config.init or not Path(config.init).expanduser().exists():
            raise
        base = locate_base(stored, config.init)
    return stored | {"base": base.address}


def inherited_tokenizer(config: TrainConfig, parts: Overrides, origin: Origin | None) -> Tokenizer | None:
    """The tokenizer to use, or None if one is to be fitted. Weights keep the one they were trained with."""
    stored, path = origin.tokenizer() if origin else None, config.tokenizer.path
    tokenizer = parts.tokenizer
    if tokenizer is not None:
        check_eot(tokenizer)
    elif path and (stored is None or Path(path).expanduser().exists()):
        tokenizer = open_tokenizer(path, config.tokenizer.eot_token)
    if stored is None or origin is None:
        return tokenizer
    kind = config.tokenizer.kind or stored.kind
    other = isinstance(tokenizer, JsonTokenizer) and tokenizer.fingerprint != stored.fingerprint
    require(
        kind == stored.kind and not other,
        f"The tokenizer differs from the {stored.kind} tokenizer in {origin.path}, so its ids would mean "
        "other text to those weights. Use that one, or start afresh in a new --out.",
    )
    return tokenizer or stored


def inherited_processor(config: TrainConfig, origin: Origin | None) -> Processor | None:
    """Weights keep the codec and the normalisation that they were trained with."""
    if origin is None or config.data.kind != "robot":
        return None
    from tokenloom.robot.fit import disagreements
    from tokenloom.robot.processor import Processor

    processor = Processor.read(origin.path, origin.record["policy"])
    stored, given = to_dict(processor.settings), to_dict(config.policy)
    changes = [
        f"policy.{k}: {stored[k]} -> {value}"
        for k, value in given.items()
        if not may_change(type(config.policy), k) and stored[k] != value
    ]
    for source in config.data.sources:
        nearest = min((disagreements(robot, source.robot or config.robot) for robot in processor.robots), key=len)
        changes.extend(nearest)
    require(
        not changes,
        f"These settings would give other meanings to the inputs and ids of {origin.path}: {'; '.join(changes)}. "
        "Undo that, or start afresh in a new --out.",
    )
    return processor
