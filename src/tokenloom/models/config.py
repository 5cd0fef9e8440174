"""The settings of a model and of its LoRA adapters."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.core.errors import require, require_integer
from tokenloom.core.registry import ModelKind
from tokenloom.core.resume_rules import by_content, fixed, permanent

Size = Literal["1m", "5m", "15m", "50m", "125m", "350m", "1b"]
Dtype = Literal["float32", "bfloat16", "float16"]
ExportDtype = Literal["float32", "bfloat16", "float16", "q8_0"]

MAX_PARAMETERS = 20_000_000_000
MAX_POSITIONS = 1 << 21
MAX_LAYERS = 1024
USUAL_CONTEXT = 1024
"""A pretrained model's context in training and evaluation, unless the user asks for more."""


@dataclass(frozen=True)
class RopeScaling:
    """RoPE scaling: how a GPT's rotary frequencies are stretched to a longer context, as a pretrained model may have
    it."""

    kind: Literal["linear", "llama3", "yarn"]
    """The method of RoPE scaling. With linear, all frequencies are scaled alike."""
    factor: float
    """The factor by which RoPE scaling stretches the context."""
    original_context: int = 1
    """The context length that the model had before RoPE scaling."""
    low_turns: float = 1.0
    """Frequencies with fewer turns than this in the original context are scaled in full (low_freq_factor, or YaRN's
    beta_slow)."""
    high_turns: float = 32.0
    """Frequencies with more turns than this in the original context are not scaled (high_freq_factor, or YaRN's
    beta_fast)."""
    attention_factor: float = 1.0
    """The factor on queries and keys, with which YaRN corrects the attention temperature."""

    def __post_init__(self) -> None:
        positive = self.factor > 0 and 0 < self.original_context <= 1 << 32
        ordered = 1e-9 < self.low_turns < self.high_turns < 1e9
        require(positive and ordered, "model.rope_scaling needs numbers above 0, and low_turns below high_turns.")


DEFAULT_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LoraConfig:
    """LoRA: train low-rank adapters on the frozen weights of --init. Checkpoints then hold only the adapters."""

    rank: int = permanent(0)
    """The rank of the LoRA adapters. With 0, all weights are trained instead."""
    alpha: float | None = permanent(None)
    """The alpha of LoRA: an adapter's output is scaled by alpha / rank. Default: twice the rank."""
    dropout: float = permanent(0.0)
    """The dropout probability on the inputs of the LoRA adapters."""
    targets: tuple[str, ...] = permanent(DEFAULT_TARGETS)
    """The linear layers that get a LoRA adapter, by name. In a model from transformers, the default stands for every
    linear layer of its blocks."""

    def __post_init__(self) -> None:
        require_integer("lora.rank", self.rank, 0)
        require(self.rank <= 4096 and self.targets, "lora.rank may be at most 4,096, and lora.targets cannot be empty.")
        require(
            0 <= self.dropout < 1 and (self.alpha is None or self.alpha > 0),
            "lora.dropout must be in [0, 1), and alpha above 0.",
        )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


@dataclass(frozen=True)
class ModelConfig:
    """The model's architecture. A dimension that is not set follows from the named size."""

    kind: ModelKind | None = permanent(None, automatic=True)
    """The model family. Default: gpt, or that of the model of --init."""
    size: Size | None = by_content(None, automatic=True)
    """A named model size, in parameters. Default: chosen from the size of the data."""
    layers: int | None = permanent(None, automatic=True)
    """The number of transformer blocks or LSTM layers. Default: that of model.size, or of the tuned recipe."""
    width: int | None = permanent(None, automatic=True)
    """The hidden size: the width of a GPT's residual stream, or of an LSTM's state. Default: that of model.size."""
    context: int | None = fixed(None, automatic=True)
    """The context length in training: the most tokens in one example. Default: chosen from model.size and the data."""
    max_context: int | None = fixed(None, automatic=True)
    """The context length of a GPT at inference, if that is longer than model.context. Default: a pretrained model's
    own."""
    heads: int | None = permanent(None, automatic=True)
    """The number of attention heads of a GPT. Default: as many as make each 32 wide, or 64 in a wide model and
    under the tuned recipe."""
    kv_heads: int | None = permanent(None, automatic=True)
    """The key and value heads of a GPT, for grouped-query attention. It must divide model.heads. Default: model.heads,
    or a quarter of it from 16 heads up."""
    head_width: int | None = permanent(None, automatic=True)
    """The dimension of each attention head of a GPT. Default: model.width / model.heads."""
    mlp_width: int | None = permanent(None, automatic=True)
    """The intermediate size of a GPT's SwiGLU MLP. Default: about 8/3 of model.width, or 9/4 in the tuned
    recipe's three layers."""
    rope_base: float | None = permanent(None, automatic=True)
    """The base (theta) of a GPT's rotary position embeddings. Default: 10,000, or 1,000,000 under the tuned recipe."""
    rope_scaling: RopeScaling | None = permanent(None, automatic=True)
    qk_norm: bool | None = permanent(None, automatic=True)
    """Apply RMSNorm to a GPT's queries and keys, as Qwen3 does. Default: true."""
    qkv_bias: bool | None = permanent(None, automatic=True)
    """Give a GPT's query, key and value projections a bias, as Qwen2 does. Default: false."""
    norm_eps: float | None = permanent(None, automatic=True)
    """The epsilon of a GPT's RMSNorm layers. Default: 1e-6."""
    embedding_width: int | None = permanent(None, automatic=True)
    """The width of an LSTM's token embeddings. Default: half of model.width."""
    vocab_size: int | None = permanent(None, automatic=True)
    """The model's vocabulary size. It is needed only for examples that come without a tokenizer. Default: the
    tokenizer's."""
    tied: bool | None = permanent(None, automatic=True)
    """Tie the weights of the output layer to the token embeddings. Default: true, but false under the tuned recipe."""
    dropout: float | None = fixed(None, automatic=True)
    """The dropout probability in training. Default: 0."""
    architecture: str | None = permanent(None, automatic=True)
    """The config.json of a model of the transformers family, as text. It comes from --init."""

    def __post_init__(self) -> None:
        widths = ("width", "head_width", "mlp_width", "embedding_width")
        for name in ("layers", "context", "max_context", "heads", "kv_heads", "vocab_size", *widths):
            if getattr(self, name) is not None:
                require_integer(f"model.{name}", getattr(self, name))
        require(0 <= (self.dropout or 0) < 1, f"model.dropout must be in [0, 1), not {self.dropout}.")
        require(
            self.rope_base is None or 1 < self.rope_base < 1e38, "model.rope_base must be above 1, and fit a float32."
        )
        require(self.norm_eps is None or self.norm_eps > 0, "model.norm_eps must be above 0.")
        require(self.positions <= MAX_POSITIONS, f"A context may have at most {MAX_POSITIONS:,} tokens.")

    @property
    def positions(self) -> int:
        """The longest context, in training or at inference."""
        return max(self.context or 1, self.max_context or 1)
