"""The dimensions of a resolved GPT."""

from dataclasses import dataclass

from tokenloom.models.family import Shape


@dataclass(frozen=True)
class GPTShape(Shape):
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    rope_base: float
    qk_norm: bool
    qkv_bias: bool
    norm_eps: float
