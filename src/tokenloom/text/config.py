"""Settings of the text tokenizer."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from tokenloom.core.errors import require, require_integer
from tokenloom.core.resume_rules import by_content, fixed
from tokenloom.core.settings import assignments


@dataclass(frozen=True)
class TokenizerConfig:
    """The text tokenizer: one to fit on the training data, or an existing one."""

    kind: Literal["char", "byte", "bpe"] | None = fixed(None, automatic=True)
    """The kind of tokenizer to fit on the training text. Default: bpe."""
    vocab_size: int | None = fixed(None, automatic=True)
    """The largest vocabulary of a fitted BPE tokenizer. Default: chosen from the size of the data."""
    path: str | None = by_content(None, automatic=True)
    """An existing tokenizer to use: a tokenizer.json, its folder, or a Hugging Face name."""
    eot_token: str | None = by_content(None, automatic=True)
    """The end-of-text (EOS) token of the tokenizer in tokenizer.path. Default: the one that it declares."""
    chat_template: str | None = by_content(None, automatic=True)
    """The chat template to train with, and to store and export with the model: a Jinja file, or default for
    tokenloom's own. Default: the model's own template, if it has one."""
    template_arguments: tuple[str, ...] = fixed(())
    """Variables of the chat template, each as NAME=VALUE, such as enable_thinking=false. The model keeps them as its
    defaults."""
    special_tokens: tuple[str, ...] = fixed(())
    """Special tokens to add to the vocabulary. A pretrained model's embeddings grow, and the rows of these tokens
    train even under LoRA."""
    parse_special_tokens: bool = fixed(False)
    """Parse text that spells a special token as that token, in the data and in this model's prompts. Use it for text
    that a chat template has already formatted."""
    split: Literal["qwen", "gpt2"] | None = fixed(None, automatic=True)
    """The pre-tokenizer of a fitted BPE, which splits text into words before the merges: that of Qwen or of GPT-2.
    Default: qwen for pretraining, unless train.recipe is given as classic, and otherwise gpt2."""

    @property
    def arguments(self) -> dict[str, Any]:
        """`template_arguments` by name. A value is JSON, True or False, or else plain text."""
        values = assignments("tokenizer.template_arguments", self.template_arguments, "enable_thinking=false")
        for name in values:
            require(name.isidentifier(), f"{name!r} in tokenizer.template_arguments is not the name of a variable.")
        return {name: _parse_value(value) for name, value in values.items()}

    def __post_init__(self) -> None:
        _ = self.arguments  # This refuses a malformed one at once.
        for token in self.special_tokens:
            usable = len(token.strip()) > 1 and token.isprintable()
            require(usable, f"A special token is two or more printable characters, not {token!r}.")
        require(not (self.path and self.kind), "Give tokenizer.kind or tokenizer.path, not both.")
        require(self.path or not self.eot_token, "tokenizer.eot_token goes with tokenizer.path.")
        is_bpe = self.kind in ("bpe", None) and not self.path
        require(is_bpe or not self.split, "tokenizer.split applies only to a fitted BPE (tokenizer.kind = bpe).")
        if self.vocab_size is not None:
            require(is_bpe, "tokenizer.vocab_size applies only to a fitted BPE (tokenizer.kind = bpe).")
            require_integer("tokenizer.vocab_size (256 bytes and the end of text)", self.vocab_size, 257)


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
