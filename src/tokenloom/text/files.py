"""Tokenizers on disk: ours, and those that someone else made."""

import json
from operator import index
from pathlib import Path
from typing import Any

import tokenizers

from tokenloom.core.errors import InputError, malformed, require
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.storage import hub
from tokenloom.storage.integrity import confine
from tokenloom.storage.records import read_json
from tokenloom.text.tokenizer import END_OF_TEXT, TOKENIZERS, Conventions, JsonTokenizer, Tokenizer

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    """Write tokenizer.json, and return what `read_tokenizer` needs beside it. A user's own is not stored."""
    if not isinstance(tokenizer, JsonTokenizer):
        return None
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    about = {"kind": tokenizer.kind, "eot_id": tokenizer.eot_id, "fingerprint": tokenizer.fingerprint}
    return about | {"conventions": to_dict(tokenizer.conventions)}


def read_tokenizer(folder: Path, about: dict[str, Any] | None) -> JsonTokenizer | None:
    if not about:
        return None
    confine(folder, [folder / "tokenizer.json"])
    with malformed(f"The tokenizer in {folder}"):
        conventions = from_dict(Conventions, about["conventions"])
        tokenizer = TOKENIZERS[about["kind"]](
            _read_backend(folder / "tokenizer.json"), index(about["eot_id"]), conventions
        )
        lacking = tokenizer.kind == "byte" and tokenizer.vocab_size < 256
        lacking = lacking or (tokenizer.kind == "char" and tokenizer.unknown_id is None)
        require(not lacking, f"The tokenizer in {folder} is not of the kind {tokenizer.kind}.")
        return tokenizer


def open_tokenizer(name: str, eot_token: str | None = None) -> JsonTokenizer:
    """Open a tokenizer.json, a folder that holds one, or a Hugging Face repository by name."""
    with malformed(f"The tokenizer {name}"):
        return _open_tokenizer(name, eot_token)


def _open_tokenizer(name: str, eot_token: str | None) -> JsonTokenizer:
    path = Path(name).expanduser()
    if path.is_file() or (path.suffix == ".json" and not path.is_dir()):
        require(path.is_file(), f"The tokenizer {path} does not exist. Check --tokenizer.path.")
        backend, name = _read_backend(path), str(path.parent)
    else:
        backend = _read_backend(hub.fetch_file(name, "tokenizer.json"))
    declared = _optional(name, "tokenizer_config.json")
    generation = _optional(name, "generation_config.json") or _optional(name, "config.json")  # As transformers does.
    template = declared.get("chat_template")
    if file := hub.find_file(name, "chat_template.jinja"):
        template = file.read_text(encoding="utf-8-sig")
    elif isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    given = {"template": template, "bos_token": _spelling(declared.get("bos_token")), "stop_ids": stops}
    eot_token = eot_token or _spelling(declared.get("eos_token"))
    for token in [eot_token] if eot_token else _USUAL_ENDS:
        if (eot_id := backend.token_to_id(token)) is not None:
            return JsonTokenizer(backend, eot_id, from_dict(Conventions, given))
    problem = f"has no token {eot_token!r}" if eot_token else "declares no end-of-text token"
    raise InputError(f"The tokenizer {name} {problem}. Name one of its tokens with --tokenizer.eot-token.")


def export_tokenizer(folder: Path, tokenizer: JsonTokenizer, template: str, stops: list[int], positions: int) -> None:
    """Write the files that transformers' `AutoTokenizer` and `generate` read."""
    eos = tokenizer.backend.id_to_token(tokenizer.eot_id)
    declared: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": eos,
        "pad_token": eos,
        "chat_template": template,
    }
    declared |= {"bos_token": tokenizer.conventions.bos_token, "clean_up_tokenization_spaces": False}
    declared |= {"model_max_length": positions, "model_input_names": ["input_ids", "attention_mask"]}
    generation: dict[str, Any] = {
        "eos_token_id": stops,
        "pad_token_id": tokenizer.eot_id,
        "do_sample": True,
        "temperature": 0.8,
    }
    if tokenizer.unknown_id not in (None, *stops):
        generation["suppress_tokens"] = [tokenizer.unknown_id]
    write_tokenizer(folder, tokenizer)
    for file, values in (("tokenizer_config.json", declared), ("generation_config.json", generation)):
        (folder / file).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _optional(name: str, file: str) -> dict[str, Any]:
    return read_json(path) if (path := hub.find_file(name, file)) else {}


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        backend.no_padding()
        backend.no_truncation()
        opening = backend.encode("").ids
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` raises Exception, and its panics are not even that.
        raise InputError(f"{path} is not a tokenizer.json: {error}.") from None
    require(None not in map(backend.id_to_token, opening), f"{path} adds ids that are not in its vocabulary.")
    return backend


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
