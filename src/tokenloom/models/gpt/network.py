"""A decoder-only transformer with the shapes and tensor names of Qwen3, Qwen2 and Llama.

Shapes: B batch, T time, W width, H heads, D head width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenloom.core.errors import require
from tokenloom.models.config import ModelConfig
from tokenloom.models.gpt.rope import rope_tables
from tokenloom.models.layers import Linear, RMSNorm, linear


@dataclass
class KVCache:
    """Preallocated keys and values. Each row has its own length, so nothing is ever padded."""

    entries: Tensor  # (layers, 2, B, key-value heads, capacity, D)
    lengths: list[int]

    def select(self, rows: Sequence[int]) -> "KVCache":
        chosen = torch.tensor(rows, dtype=torch.int64, device=self.entries.device)
        return KVCache(self.entries.index_select(2, chosen), [self.lengths[row] for row in rows])

    def put(self, row: int, other: "KVCache") -> None:
        length = self.lengths[row] = other.lengths[0]
        self.entries[:, :, row, :, :length] = other.entries[:, :, 0, :, :length]


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def attend_cached(q: Tensor, k: Tensor, v: Tensor, entries: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    """Write k and v into one layer's cache at `positions` (B, T), then attend to all that is there."""
    index = positions[:, None, :, None].expand_as(k)
    keys = entries[0].scatter_(2, index, k.to(entries.dtype))[:, :, : mask.shape[-1]]
    values = entries[1].scatter_(2, index, v.to(entries.dtype))[:, :, : mask.shape[-1]]
    return F.scaled_dot_product_attention(q, keys, values, attn_mask=mask, enable_gqa=True)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, pairing entry i with entry i + D/2. The first half of `sin` is already negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.width and config.heads and config.kv_heads and config.head_width
        width, self.head_width, bias = config.width, config.head_width, bool(config.qkv_bias)
        self.q_proj = Linear(width, config.heads * self.head_width, bias)
        self.k_proj = Linear(width, config.kv_heads * self.head_width, bias)
        self.v_proj = Linear(width, config.kv_heads * self.head_width, bias)
        self.o_proj = Linear(config.heads * self.head_width, width, bias=False)
        self.q_norm = RMSNorm(self.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_width, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_width)  # (B, T, H, D)
        v = self.v_proj(x).view(heads)
        # Under autocast the projections are bfloat16, and the norms are computed in full precision.
        q = rotate(self.q_norm(self.q_proj(x).view(heads).to(x.dtype)), cos, sin)
        k = rotate(self.k_norm(self.k_proj(x).view(heads).to(x.dtype)), cos, sin)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = Linear(width, hidden, bias=False)
        self.up_proj = Linear(width, hidden, bias=False)
        self.down_proj = Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.width and config.mlp_width
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        self.mlp = SwiGLU(config.width, config.mlp_width)
        self.dropout = nn.Dropout(config.dropout or 0.0)
        # Each block starts as the identity, so depth needs no long warm-up.
        nn.init.zeros_(self.self_attn.o_proj.weight)
        nn.init.zeros_(self.mlp.down_proj.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, attend))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class GPT(nn.Module):
    """RMSNorm, RoPE, QK-norm, grouped-query attention and SwiGLU."""

    cos: Tensor
    sin: Tensor
    recompute = False
    """Keep only each block's input, and run the block again for its gradient."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.vocab_size and config.width and config.layers and config.context
        assert config.head_width and config.rope_base
        self.config = config
        self.max_positions = config.positions
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)
        # A tied model has no second tensor, so no copy or load can untie it.
        self.lm_head = None if config.tied else Linear(config.width, config.vocab_size, bias=False)

        cos, sin = rope_tables(config.head_width, config.rope_base, config.rope_scaling, config.positions)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def new_state(self, rows: int, capacity: int) -> KVCache:
        assert self.config.kv_heads and self.config.head_width
        shape = (len(self.layers), 2, rows, self.config.kv_heads, capacity, self.config.head_width)
        return KVCache(self.norm.weight.new_zeros(shape), [0] * rows)

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))

    def forward(self, ids: Tensor, state: KVCache | None = None) -> tuple[Tensor, KVCache | None]:
        """Logits (B, T, vocabulary). A cache from `new_state` is continued, and updated in place."""
        hidden, state = self.transform(self.embed_tokens(ids), state)
        return self.logits(hidden), state

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, (self.lm_head or self.embed_tokens).weight)

    def transform(self, x: Tensor, state: KVCache | None = None) -> tuple[Tensor, KVCache | None]:
        """All that lies between the input and the output embeddings: (B, T, W) to (B, T, W)."""
        time = x.shape[1]
        end = time + (max(state.lengths) if state else 0)
        require(end <= self.max_positions, f"{end} tokens do not fit a context of {self.max_positions}.")
        if state:
            positions = torch.tensor(state.lengths, device=x.device)[:, None] + torch.arange(time, device=x.device)
            state.lengths = [length + time for length in state.lengths]
            return self.transform_at(x, positions, state.entries, end), state
        for block in self.layers:
            arguments = x, self.cos[:time], self.sin[:time], attend_causally
            x = (
                checkpoint(block, *arguments, use_reentrant=False)
                if self.recompute and self.training
                else block(*arguments)
            )
        return self.norm(x), None

    def transform_at(self, x: Tensor, positions: Tensor, entries: Tensor, end: int) -> Tensor:
        """With tokens at `positions` (B, T), which attend to the first `end` places of a cache."""
        cos, sin = self.cos[positions], self.sin[positions]
        mask = torch.arange(end, device=x.device) <= positions[:, None, :, None]  # (B, 1, T, end)
        for block, own in zip(self.layers, entries, strict=True):
            # `forward` itself, since a block that was compiled for training would compile again for each length.
            x = block.forward(x, cos, sin, partial(attend_cached, entries=own, positions=positions, mask=mask))
        return self.norm(x)
