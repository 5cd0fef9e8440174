"""The `model/` folder: weights, the settings that build the network, and the tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import MODEL_RECORD, VERSION, WEIGHTS
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.models.config import ModelConfig
from tokenloom.storage.integrity import checksums, verify_checksums
from tokenloom.storage.records import read_record, write_record
from tokenloom.text.files import read_tokenizer, write_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer, Tokenizer

More = Callable[[Path], dict[str, Any]]
"""Writes further files of a model, such as a policy's codec, and returns further entries of its record."""

_SHAPE = {
    "step": int,
    "parameters": int,
    "settings": dict,
    "files": {"*": str, WEIGHTS: str},
    "tokenizer?": {"kind": str},
    "lora?": {"base": str, "fingerprint": str, "settings": dict},
    "policy?": {"settings": dict, "codec": str, "robots": [{"settings": {"name": str}}]},
}


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "ModelFolder":
        return cls(path, read_record(path / MODEL_RECORD, "model", VERSION))

    def verify(self) -> None:
        verify_checksums(self.path, self.record["files"])

    @property
    def settings(self) -> ModelConfig:
        """For a user's own network, only the context and the vocabulary size; `kind` is None."""
        return from_dict(ModelConfig, self.record["settings"], "model.")

    def tokenizer(self) -> JsonTokenizer | None:
        """None if the model was trained on ids alone, or with a user's own tokenizer object."""
        return read_tokenizer(self.path, self.record.get("tokenizer"))


def describe_model(
    path: Path, settings: ModelConfig, tokenizer: Tokenizer | None, step: int, parameters: int, more: More | None
) -> None:
    """Complete a folder that holds the weights."""
    about = write_tokenizer(path, tokenizer)
    record = {"step": step, "parameters": parameters, "settings": to_dict(settings), "tokenizer": about}
    record |= more(path) if more else {}
    write_record(path / MODEL_RECORD, "model", VERSION, record | {"files": checksums(path)})
