"""A tokenizer as the vocabulary of a GGUF file.

GGUF holds tokens and merges, but no pipeline: `tokenizer.ggml.pre` names a pre-tokenizer that is built into llama.cpp.
So the structure of tokenizer.json is matched against those, and any other is refused.
"""

import json
import logging
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from tokenizers import pre_tokenizers

from tokenloom.core.errors import InputError
from tokenloom.text.tokenizer import JsonTokenizer
from tokenloom.text.words import LLAMA3_PATTERN, QWEN_PATTERN

log = logging.getLogger(__name__)

Step = dict[str, Any]
"""One normalizer or pre-tokenizer of a tokenizer.json."""

_GPT2_SPLIT: Step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTES: Step = _GPT2_SPLIT | {"use_regex": False}
_DIGITS: Step = {"type": "Digits", "individual_digits": True}
_LLAMA3_SPLIT: Step = {"type": "Split", "pattern": {"Regex": LLAMA3_PATTERN}, "behavior": "Isolated", "invert": False}
_QWEN_SPLIT: Step = _LLAMA3_SPLIT | {"pattern": {"Regex": QWEN_PATTERN}}
# Each name stands for these steps, and for whether a word that is a token skips the merges (`ignore_merges`).
_PRE_TOKENIZERS = {
    "gpt-2": ([_GPT2_SPLIT], False),
    "smollm": ([_DIGITS, _GPT2_SPLIT], False),
    "llama-bpe": ([_LLAMA3_SPLIT, _BYTES], True),
    "dbrx": ([_LLAMA3_SPLIT, _BYTES], False),
    "qwen2": ([_QWEN_SPLIT, _BYTES], False),
}
_SPACE_PREFIX: Step = {"type": "Prepend", "prepend": "▁"}
_SPACE_MARK: Step = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# llama.cpp needs at least one merge. This one never applies, because no UTF-8 text has the byte 0xFF.
_IDLE_MERGE = "ÿ ÿ"


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    """A byte-level BPE has a pre-tokenizer and merges. A SentencePiece BPE has a score for each token instead."""

    tokens: list[str]
    types: list[TokenType]
    pre_tokenizer: str | None = None
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    add_space_prefix: bool = False

    def add_to(self, writer: Any) -> None:
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(list(map(int, self.types)))
        writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        writer.add_add_space_prefix(self.add_space_prefix)
        if TokenType.UNKNOWN in self.types:
            writer.add_unk_token_id(self.types.index(TokenType.UNKNOWN))


def convert_vocabulary(tokenizer: JsonTokenizer) -> Vocabulary:
    """Refuse a tokenizer that llama.cpp does not have, and warn of any text on which the two will still differ."""
    spec = json.loads(tokenizer.backend.to_str())
    model = spec["model"]
    _support(model["type"] == "BPE", f"it is a {model['type']} model, and not a BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        _support(not model.get(option), f"its BPE has a {option}")
    _support(len(tokenizer.opening) <= 1, "it begins each text with several special tokens")
    normalizers = _steps(spec["normalizer"], "normalizers")
    splitters = _steps(spec["pre_tokenizer"], "pretokenizers")

    vocabulary = _list_tokens(tokenizer)
    if model["byte_fallback"] and not any(step["type"] == "ByteLevel" for step in splitters):
        _as_sentencepiece(vocabulary, model, normalizers, splitters)
    elif not (normalizers or splitters or model["merges"] or model["ignore_merges"]):
        _as_characters(vocabulary)
    else:
        _as_byte_level(vocabulary, model, normalizers, splitters)

    options = ["lstrip", "rstrip", "single_word", *(["normalized"] if vocabulary.add_space_prefix else [])]
    for option in options:
        if marked := [token["content"] for token in spec["added_tokens"] if token[option]]:
            log.warning(
                f"GGUF cannot hold the option {option} of {len(marked)} added token(s), such as {marked[0]!r}. "
                "llama.cpp may tokenize the text next to them differently."
            )
    return vocabulary


def _support(condition: object, problem: str) -> None:
    if not condition:
        raise InputError(
            f"llama.cpp would not give the ids of this model's tokenizer: {problem}. Export with --format hf instead."
        )


def _steps(stage: Step | None, members: str) -> list[Step]:
    """A stage of the pipeline as a flat list, without `trim_offsets`, which changes no id."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        return [step for member in stage[members] for step in _steps(member, members)]
    return [{key: value for key, value in stage.items() if key != "trim_offsets"}]


def _spell(steps: list[Step]) -> str:
    return json.dumps(steps, ensure_ascii=False)


def _list_tokens(tokenizer: JsonTokenizer) -> Vocabulary:
    vocabulary = Vocabulary([], [])
    added = tokenizer.backend.get_added_tokens_decoder()
    for index in range(tokenizer.vocab_size):
        token = added[index].content if index in added else tokenizer.backend.id_to_token(index)
        if not token:
            token, kind = f"[PAD{index}]", TokenType.UNUSED
        elif index == tokenizer.eot_id:
            kind = TokenType.CONTROL
        elif index == tokenizer.unknown_id:
            kind = TokenType.UNKNOWN
        elif index in added:
            kind = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        else:
            kind = TokenType.NORMAL
        vocabulary.tokens.append(token)
        vocabulary.types.append(kind)
    _support(len(set(vocabulary.tokens)) == tokenizer.vocab_size, "two of its ids are spelled alike")
    return vocabulary


def _as_byte_level(vocabulary: Vocabulary, model: Step, normalizers: list[Step], splitters: list[Step]) -> None:
    _support(normalizers in ([], [{"type": "NFC"}]), f"it has the normalizer {_spell(normalizers)}")
    names = [name for name, known in _PRE_TOKENIZERS.items() if known == (splitters, model["ignore_merges"])]
    _support(names, f"it has the pre-tokenizer {_spell(splitters)}{' with ignore_merges' * model['ignore_merges']}")
    # Without merges it does not matter where the words end, so the name is the one that Ollama takes for granted.
    vocabulary.pre_tokenizer = names[0] if model["merges"] or model["ignore_merges"] else "qwen2"
    vocabulary.merges = [" ".join(pair) for pair in model["merges"]] or [_IDLE_MERGE]
    if normalizers:
        log.warning(
            "This tokenizer normalizes text to Unicode NFC, and llama.cpp does not. Text in another form, such as a "
            "letter followed by a combining accent, gets other ids there."
        )


def _as_characters(vocabulary: Vocabulary) -> None:
    """A vocabulary of characters becomes a byte-level BPE whose merges join the bytes of each character."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = set()
    for index, token in enumerate(vocabulary.tokens):
        if vocabulary.types[index] == TokenType.NORMAL:
            vocabulary.tokens[index] = spelled = to_bytes.pre_tokenize_str(token)[0][0]
            if len(token) == 1:
                merges |= {f"{spelled[:end]} {spelled[end]}" for end in range(1, len(spelled))}
    vocabulary.pre_tokenizer = "gpt-2"
    vocabulary.merges = sorted(merges) or [_IDLE_MERGE]
    log.warning("llama.cpp leaves out the characters that this char tokenizer lacks, where tokenloom refuses them.")


def _as_sentencepiece(vocabulary: Vocabulary, model: Step, normalizers: list[Step], splitters: list[Step]) -> None:
    """llama.cpp joins any two neighbours that spell a token, those with the highest score first."""
    _support(not splitters, f"it is a SentencePiece BPE with the pre-tokenizer {_spell(splitters)}")
    is_known = normalizers in ([_SPACE_PREFIX, _SPACE_MARK], [_SPACE_MARK])
    _support(is_known, f"it is a SentencePiece BPE with the normalizer {_spell(normalizers)}")
    _support(not model["ignore_merges"], "it is a SentencePiece BPE with ignore_merges")
    ids = model["vocab"]
    for byte in range(256):
        _support((token := f"<0x{byte:02X}>") in ids, f"its byte fallback has no token {token}")
        vocabulary.types[ids[token]] = TokenType.BYTE

    normal = [
        token for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True) if kind == TokenType.NORMAL
    ]
    splits = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    joinable = {(left, right) for left, right in splits if left in ids and right in ids}
    _support(joinable <= set(map(tuple, model["merges"])), "its merges are not those of a SentencePiece model")
    vocabulary.scores = [0.0] * len(vocabulary.tokens)
    for rank, (left, right) in reversed(list(enumerate(model["merges"]))):  # A token's first merge sets its score.
        vocabulary.scores[ids[left + right]] = -float(rank)
    vocabulary.add_space_prefix = _SPACE_PREFIX in normalizers
