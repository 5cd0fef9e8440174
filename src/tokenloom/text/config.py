"""Settings of the text tokenizer."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.core.errors import require, require_integer
from tokenloom.core.resume_rules import by_content, fixed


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

    def __post_init__(self) -> None:
        require(not (self.path and self.kind), "Give tokenizer.kind or tokenizer.path, not both.")
        require(self.path or not self.eot_token, "tokenizer.eot_token goes with tokenizer.path.")
        if self.vocab_size is not None:
            is_bpe = self.kind in ("bpe", None) and not self.path
            require(is_bpe, "tokenizer.vocab_size applies only to a fitted BPE (tokenizer.kind = bpe).")
            require_integer("tokenizer.vocab_size (256 bytes and the end of text)", self.vocab_size, 257)
