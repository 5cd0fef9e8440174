"""Settings of the text tokenizer."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.core.errors import require, require_integer


@dataclass(frozen=True)
class TokenizerConfig:
    """How text becomes tokens."""

    kind: Literal["char", "byte", "bpe"] | None = None
    """The tokenizer to fit on the training text. Default: bpe."""
    vocab_size: int | None = None
    """The most tokens that a BPE may have. Default: from the size of the data."""
    path: str | None = None
    """An existing tokenizer instead: a tokenizer.json, its folder, or a Hugging Face name."""
    eot_token: str | None = None
    """The end-of-text token of an existing tokenizer. Default: the one that it declares."""

    def __post_init__(self) -> None:
        require(not (self.path and self.kind), "Give tokenizer.kind or tokenizer.path, not both.")
        require(self.path or not self.eot_token, "tokenizer.eot_token goes with tokenizer.path.")
        if self.vocab_size is not None:
            is_bpe = self.kind in ("bpe", None) and not self.path
            require(is_bpe, "tokenizer.vocab_size applies only to a fitted BPE (tokenizer.kind = bpe).")
            require_integer("tokenizer.vocab_size (256 bytes and the end of text)", self.vocab_size, 257)
