"""A Hugging Face model, in a folder or on the Hub. Only JSON, templates and safetensors are ever read."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require
from tokenloom.core.registry import MODEL_FAMILIES
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import HuggingFaceFormat, Unsupported, get_family
from tokenloom.storage import hub
from tokenloom.storage.records import read_json
from tokenloom.text.files import open_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model, with the attributes of a `ModelFolder`."""

    name: str
    """The folder, or OWNER/NAME@COMMIT."""
    path: Path
    settings: ModelConfig
    shards: tuple[Path, ...]
    format: HuggingFaceFormat
    assets: dict[str, Any] = field(default_factory=dict)
    lora: None = None
    changed_class: None = None

    def tokenizer(self) -> JsonTokenizer | None:
        return open_tokenizer(self.name) if hub.find_file(self.name, "tokenizer.json") else None


def is_hub_name(name: str) -> bool:
    """Whether this is OWNER/NAME or OWNER/NAME@REVISION. If OWNER is a local folder, it is a mistyped path instead."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name)) and not Path(name.partition("/")[0]).exists()


def open_pretrained(name: str) -> Pretrained:
    """Open a folder or a Hub repository. The settings are checked before any weights are downloaded."""
    name = hub.pin(name, CONFIG)
    path = hub.fetch_file(name, CONFIG)
    try:
        format, settings = _read_config(read_json(path))
    except InputError as error:
        raise InputError(f"Cannot load {name}: {str(error).rstrip('.')}.") from None
    return Pretrained(name, path.parent, settings, _fetch_shards(name), format)


def _read_config(config: dict[str, Any]) -> tuple[HuggingFaceFormat, ModelConfig]:
    """The first family that takes the model decides."""
    formats = [format for kind in MODEL_FAMILIES if (format := get_family(kind).hugging_face)]
    for format in formats[:-1]:
        with contextlib.suppress(Unsupported):
            return format, format.read_config(config)
    return formats[-1], formats[-1].read_config(config)


def _fetch_shards(name: str) -> tuple[Path, ...]:
    if single := hub.find_file(name, WEIGHTS):
        return (single,)
    index = hub.find_file(name, INDEX)
    if index is None:
        raise InputError(
            f"{name} has no safetensors weights. Pickled ones (.bin, .pt) can run code, and are not loaded. If you "
            "trust them, load the model in transformers, and write it again with save_pretrained."
        )
    places = read_json(index).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    sound = shards and all(re.fullmatch(r"[\w.-]{1,200}\.safetensors", file) for file in shards)
    require(sound, f"{index} must map tensors to safetensors files beside it.")
    return tuple(hub.fetch_file(name, file) for file in shards)
