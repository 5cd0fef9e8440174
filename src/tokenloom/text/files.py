"""Tokenizers on disk: ours, and those that someone else made."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from tokenloom.core import hub
from tokenloom.core.errors import InputError, require
from tokenloom.text.tokenizer import END_OF_TEXT, TOKENIZERS, JsonTokenizer, Tokenizer

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    """Write tokenizer.json, and return what `read_tokenizer` needs beside it. A user's own is not stored."""
    if not isinstance(tokenizer, JsonTokenizer):
        return None
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    return {"kind": tokenizer.kind, "eot_id": tokenizer.eot_id, "fingerprint": tokenizer.fingerprint}


def read_tokenizer(folder: Path, about: dict[str, Any] | None) -> JsonTokenizer | None:
    return TOKENIZERS[about["kind"]](_read_backend(folder / "tokenizer.json"), about["eot_id"]) if about else None


def open_tokenizer(name: str, eot_token: str | None = None) -> JsonTokenizer:
    """Open a tokenizer.json, a folder that holds one, or a Hugging Face repository by name."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    elif not path.exists() and path.suffix != ".json":
        path = hub.fetch(name, "tokenizer.json")
        hub.download(name, "tokenizer_config.json")  # Lands beside the first file.
    require(path.is_file(), f"The tokenizer {path} does not exist. Check --tokenizer.path.")
    backend = _read_backend(path)
    eot_token = eot_token or _declared_end(path.with_name("tokenizer_config.json"))
    for token in [eot_token] if eot_token else _USUAL_ENDS:
        if (eot_id := backend.token_to_id(token)) is not None:
            return JsonTokenizer(backend, eot_id)
    problem = f"has no token {eot_token!r}" if eot_token else "declares no end-of-text token"
    raise InputError(f"The tokenizer {name} {problem}. Name one of its tokens with --tokenizer.eot-token.")


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises the base class.
        raise InputError(f"{path} is not a tokenizer.json: {error}.") from None


def _declared_end(path: Path) -> str | None:
    try:
        token = json.loads(path.read_bytes()).get("eos_token")
    except (OSError, ValueError):
        return None
    return token["content"] if isinstance(token, dict) else token
