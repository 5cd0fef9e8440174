"""Reading and writing tokenizers: our own, and those of Hugging Face models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import tokenizers

from tokenloom.core.charset import read_small_text
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.storage import hub
from tokenloom.storage.integrity import confine
from tokenloom.storage.records import parse_record, read_json, write_json
from tokenloom.text.template import DEFAULT_TEMPLATE
from tokenloom.text.tokenizer import END_OF_TEXT, TOKENIZERS, Conventions, JsonTokenizer, Tokenizer, is_unicode

_COMMON_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


@dataclass(frozen=True)
class TokenizerRecord:
    """What a store or a model folder records beside its tokenizer.json."""

    kind: Literal["bpe", "byte", "char"]
    eot_id: int
    fingerprint: str
    conventions: Conventions


class _AddedToken(msgspec.Struct):
    content: str | None = None
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    """The keys that are read from transformers' tokenizer_config.json."""

    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[str, _AddedToken] = {}
    additional_special_tokens: list[str | _AddedToken] | None = None


def write_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    """Write tokenizer.json, and return its `TokenizerRecord` as JSON values. A user's own object is not stored."""
    if not isinstance(tokenizer, JsonTokenizer):
        return None
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    record = {"kind": tokenizer.kind, "eot_id": tokenizer.eot_id, "fingerprint": tokenizer.fingerprint}
    return record | {"conventions": to_dict(tokenizer.conventions)}


def read_tokenizer(folder: Path, record: TokenizerRecord | None) -> JsonTokenizer | None:
    if record is None:
        return None
    confine(folder, [folder / "tokenizer.json"])
    tokenizer = TOKENIZERS[record.kind](_read_backend(folder / "tokenizer.json"), record.eot_id, record.conventions)
    lacks_bytes = tokenizer.kind == "byte" and tokenizer.vocab_size < 256
    lacks_unknown = tokenizer.kind == "char" and tokenizer.unknown_id is None
    require(not (lacks_bytes or lacks_unknown), f"The tokenizer in {folder} is not of the kind {tokenizer.kind}.")
    return tokenizer


def open_tokenizer(name: str, eot_token: str | None = None) -> JsonTokenizer:
    """Open a tokenizer.json, a folder that holds one, or a Hugging Face repository by name."""
    path = Path(name).expanduser()
    if path.is_file() or (path.suffix == ".json" and not path.is_dir()):
        require(path.is_file(), f"The tokenizer {path} does not exist. Check --tokenizer.path.")
        backend, name = _read_backend(path), str(path.parent)
    else:
        name = hub.pin(name, "tokenizer.json")
        backend = _read_backend(hub.fetch_file(name, "tokenizer.json"))
    # As transformers does, the EOS ids come from config.json only if there are no generation settings.
    generation = _optional_json(name, "generation_config.json") or _optional_json(name, "config.json")
    files = {key: hub.find_file(name, file) for key, file in _TEMPLATE_FILES.items()}
    declared = parse_record(_optional_json(name, hub.LAST_FILE), _TokenizerConfig, f"The tokenizer {name}")
    _add_declared_tokens(backend, declared)

    if isinstance(declared.chat_template, list):
        templates = {each.name: each.template for each in declared.chat_template}
    else:
        templates = {"default": declared.chat_template} if declared.chat_template else {}
    if any(files.values()):
        templates = {key: read_small_text(file, "chat template") for key, file in files.items() if file}
    stops = generation.get("eos_token_id")
    given = {
        "template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
        "bos_token": _token_text(declared.bos_token),
        "stop_ids": stops if isinstance(stops, list) else [] if stops is None else [stops],
    }
    eot_token = eot_token or _token_text(declared.eos_token)
    candidates = [eot_token] if eot_token else _COMMON_EOS_TOKENS
    for token in candidates:
        if is_unicode(token) and (eot_id := backend.token_to_id(token)) is not None:
            return JsonTokenizer(backend, eot_id, from_dict(Conventions, given))
    problem = f"has no token {eot_token!r}" if eot_token else "declares no end-of-text token"
    raise InputError(f"The tokenizer {name} {problem}. Name one of its tokens with --tokenizer.eot-token.")


def export_tokenizer(folder: Path, tokenizer: JsonTokenizer, model_type: str, stops: list[int], positions: int) -> None:
    """Write the files that transformers' `AutoTokenizer` and `generate` read."""
    eos = tokenizer.backend.id_to_token(tokenizer.eot_id)
    own = tokenizer.conventions
    template: Any = own.template or DEFAULT_TEMPLATE
    if own.tool_template:
        template = [{"name": "default", "template": template}, {"name": "tool_use", "template": own.tool_template}]
    declared: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": eos,
        "pad_token": eos,
        "chat_template": template,
    }
    declared |= {"bos_token": tokenizer.conventions.bos_token, "clean_up_tokenization_spaces": False}
    declared |= {"model_max_length": positions, "model_input_names": ["input_ids", "attention_mask"]}
    if model_type == "qwen2" and not isinstance(tokenizer.backend.normalizer, tokenizers.normalizers.NFC):
        # For this model type, transformers 5 overrides `tokenizer_class` and rebuilds the tokenizer as Qwen's, unless
        # there is an `auto_map`. This one names no code: a built-in class wins over it.
        declared["auto_map"] = {"AutoTokenizer": [None, "PreTrainedTokenizerFast"]}
    generation: dict[str, Any] = {
        "eos_token_id": stops,
        "pad_token_id": tokenizer.eot_id,
        "do_sample": True,
        "temperature": 0.8,
    }
    if tokenizer.unknown_id not in (None, *stops):
        generation["suppress_tokens"] = [tokenizer.unknown_id]
    write_tokenizer(folder, tokenizer)
    write_json(folder / "tokenizer_config.json", declared)
    write_json(folder / "generation_config.json", generation)


def _add_declared_tokens(backend: tokenizers.Tokenizer, declared: _TokenizerConfig) -> None:
    """Add the tokens that only tokenizer_config.json lists, in the order that gives them transformers' ids."""
    by_id = sorted(declared.added_tokens_decoder.items(), key=lambda item: (len(item[0]), item[0]))
    named = [_AddedToken(_token_text(token), special=True) for token in declared.additional_special_tokens or ()]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in [*(token for _, token in by_id), *named]:
        if token.content and token.content not in known and is_unicode(token.content):
            normalized = not token.special if token.normalized is None else token.normalized
            options: dict[str, Any] = msgspec.structs.asdict(token) | {"normalized": normalized}
            backend.add_tokens([tokenizers.AddedToken(**options)])
            known.add(token.content)


def _optional_json(name: str, file: str) -> dict[str, Any]:
    return read_json(path) if (path := hub.find_file(name, file)) else {}


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        backend.no_padding()
        backend.no_truncation()
        bos_ids = backend.encode("").ids
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` raises Exception, and its panics are not even that.
        raise InputError(f"{path} is not a tokenizer.json: {error}.") from None
    require(None not in map(backend.id_to_token, bos_ids), f"{path} adds ids that are not in its vocabulary.")
    return backend


def _token_text(token: str | _AddedToken | None) -> str | None:
    return token.content if isinstance(token, _AddedToken) else token
