"""What an export takes over from the published model that its run began with, and that no checkpoint holds."""

import logging
import shutil
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.locate import Located, locate
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.errors import InputError
from tokenloom.storage import hub
from tokenloom.storage.records import read_json, write_json

log = logging.getLogger(__name__)

_TOKENIZER_KEYS = ("padding_side", "extra_special_tokens", "model_specific_special_tokens", "processor_class")
_GENERATION_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "pad_token_id")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_MAX_ANCESTORS = 16


def copy_published_settings(found: Located, base: str | None, folder: Path) -> None:
    """Give the export in `folder` the named tokens, the sampling defaults and the image processor of that model."""
    try:
        name = _published_name(locate(base) if base else found)
        tokenizer = _read(name, "tokenizer_config.json")
        tokens = [key for key in tokenizer if key.endswith("_token") and not key.startswith(("add_", "eos_"))]
        _update(folder / "tokenizer_config.json", tokenizer, [*tokens, *_TOKENIZER_KEYS])
        _update(folder / "generation_config.json", _read(name, "generation_config.json"), list(_GENERATION_KEYS))
        if "vision_config" in _read(name, "config.json"):
            for file in _PROCESSOR_FILES:
                if path := hub.find_file(name, file):
                    shutil.copyfile(path, folder / file)
    except InputError as error:
        log.warning("The export lacks the pad token, sampling defaults and image processor of its base: %s", error)


def _published_name(found: Located) -> str:
    for _ in range(_MAX_ANCESTORS):
        if isinstance(found.folder, Pretrained):
            return found.folder.name
        state = trainer_state(found.checkpoint)
        if not (parent := found.lora.base if found.lora else state and state.config.get("init")):
            break
        found = locate(str(parent))
    raise InputError("it is not known which model that was.")


def _read(name: str, file: str) -> dict[str, Any]:
    return read_json(path) if (path := hub.find_file(name, file)) else {}


def _update(path: Path, published: dict[str, Any], keys: list[str]) -> None:
    write_json(path, read_json(path) | {key: published[key] for key in keys if published.get(key) is not None})
