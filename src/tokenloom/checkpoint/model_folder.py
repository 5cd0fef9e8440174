"""The `model/` folder: the weights, the settings that build the network, the tokenizer, and a task's assets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.checkpoint.format import MODEL_RECORD, VERSION, WEIGHTS
from tokenloom.core.errors import DamagedError
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.models.config import LoraConfig, ModelConfig
from tokenloom.storage.integrity import checksums
from tokenloom.storage.records import parse_record, read_record, write_record
from tokenloom.text.files import TokenizerRecord, read_tokenizer, write_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer

SaveAssets = Callable[[Path], dict[str, Any]]
"""Writes further files of a model, such as a policy's codec, and returns further entries of its record."""


@dataclass(frozen=True)
class LoraRecord:
    """A LoRA's settings, and its base model by name and by fingerprint."""

    base: str
    fingerprint: str
    settings: dict[str, Any]
    tokens: tuple[int, ...] = ()
    """The ids whose embeddings are trained too."""

    @property
    def config(self) -> LoraConfig:
        return from_dict(LoraConfig, self.settings, "lora.")


class ModelRecord(msgspec.Struct):
    """The entries of model.json that do not depend on the task."""

    step: int
    parameters: int
    settings: dict[str, Any]
    files: dict[str, str]
    tokenizer: TokenizerRecord | None = None
    lora: LoraRecord | None = None
    changed_class: str | None = None
    """The class of a user's network that has these settings, but other code than they build."""


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    record: ModelRecord
    assets: dict[str, Any]
    """The other entries of model.json, each of which belongs to a task."""

    @classmethod
    def open(cls, path: Path) -> "ModelFolder":
        content = read_record(path / MODEL_RECORD, "model", VERSION)
        record = parse_record(content, ModelRecord, path / MODEL_RECORD)
        if WEIGHTS not in record.files:
            raise DamagedError(f"{path / MODEL_RECORD} is damaged: it has no checksum of {WEIGHTS}.")
        return cls(path, record, {key: value for key, value in content.items() if key not in record.__struct_fields__})

    @property
    def settings(self) -> ModelConfig:
        """For a user's own network, only the context and the vocabulary size; `kind` is None."""
        return from_dict(ModelConfig, self.record.settings, "model.")

    @property
    def lora(self) -> LoraRecord | None:
        return self.record.lora

    @property
    def changed_class(self) -> str | None:
        return self.record.changed_class

    def tokenizer(self) -> JsonTokenizer | None:
        """None if the model was trained on ids alone, or with a user's own tokenizer object."""
        return read_tokenizer(self.path, self.record.tokenizer)


def write_model_record(
    path: Path, settings: ModelConfig, tokenizer: Tokenizer | None, step: int, parameters: int, save: SaveAssets | None
) -> None:
    """Add the tokenizer, the task's assets and model.json to a folder that already holds the weights."""
    record = {"step": step, "parameters": parameters, "settings": to_dict(settings)}
    record["tokenizer"] = write_tokenizer(path, tokenizer)
    record |= save(path) if save else {}
    write_record(path / MODEL_RECORD, "model", VERSION, record | {"files": checksums(path)})
