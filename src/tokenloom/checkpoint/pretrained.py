"""A Hugging Face model, in a folder or on the hub. Only JSON, templates and safetensors are ever read."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import ModelConfig
from tokenloom.models.gpt.hugging_face import read_config
from tokenloom.storage import hub
from tokenloom.storage.records import read_json
from tokenloom.text.files import open_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Pretrained:
    """It stands where a `ModelFolder` does."""

    name: str
    path: Path
    settings: ModelConfig
    shards: tuple[Path, ...]
    record: dict[str, Any] = field(default_factory=dict)

    def tokenizer(self) -> JsonTokenizer | None:
        return open_tokenizer(self.name) if hub.find_file(self.name, "tokenizer.json") else None


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def open_pretrained(name: str) -> Pretrained:
    """The settings are checked before any weights are downloaded."""
    path = hub.fetch_file(name, CONFIG)
    try:
        settings = read_config(read_json(path))
    except (InputError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        problem = error if isinstance(error, InputError) else f"its {CONFIG} is malformed ({error!r})"
        raise InputError(f"Cannot load {name}: {str(problem).rstrip('.')}.") from None
    if single := hub.find_file(name, WEIGHTS):
        return Pretrained(name, path.parent, settings, (single,))
    index = hub.find_file(name, INDEX)
    if index is None:
        raise InputError(
            f"{name} has no safetensors weights. Pickled ones (.bin, .pt) can run code, and are not loaded."
        )
    places = read_json(index).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    sound = shards and all(re.fullmatch(r"[\w.-]{1,200}\.safetensors", file) for file in shards)
    require(sound, f"{index} must map tensors to safetensors files beside it.")
    return Pretrained(name, path.parent, settings, tuple(hub.fetch_file(name, file) for file in shards))
