"""A decoder-only transformer with the shapes and tensor names of Qwen3, Qwen2 and Llama.

Shapes: B batch, T time, W width, H heads, D head width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenloom.core.errors import require
from tokenloom.models.config import ModelConfig
from tokenloom.models.gpt.rope import rope_tables
from tokenloom.models.gpt.shape import GPTShape
from tokenloom.models.layers import Linear, RMSNorm
from tokenloom.models.network import CpuTransform, DecodeStep, Network


@dataclass
class KVCache:
    """The KV cache: preallocated keys and values. Each row has its own length, so no prompt is ever padded."""

    entries: Tensor  # (layers, 2, B, key-value heads, capacity, D)
    lengths: list[int]

    def row(self, row: int) -> Tensor:
        return self.entries[:, :, row]

    def select(self, rows: Sequence[int]) -> "KVCache":
        chosen = torch.tensor(rows, dtype=torch.int64, device=self.entries.device)
        return KVCache(self.entries.index_select(2, chosen), [self.lengths[row] for row in rows])

    def put(self, row: int, other: "KVCache") -> None:
        length = self.lengths[row] = other.lengths[0]
        self.row(row)[..., :length, :] = other.row(0)[..., :length, :]

    def rewind_to(self, length: int) -> None:
        self.lengths = [length] * len(self.lengths)


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps queries, keys and values, each (B, H, T, D), to the attention output."""


def attend_causally(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if not v.is_cpu and v.dtype == torch.float32:  # A GPU's fused kernel for float32 takes no grouped-query heads.
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def attend_and_store(q: Tensor, k: Tensor, v: Tensor, entries: Tensor) -> Tensor:
    """Prefill one layer's empty cache. That needs no mask, so it can use FlashAttention."""
    entries[0, :, :, : k.shape[2]], entries[1, :, :, : v.shape[2]] = k, v
    return attend_causally(q, k, v)


def attend_cached(q: Tensor, k: Tensor, v: Tensor, entries: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    """Write k and v into one layer's cache at `positions` (B, T), then attend to all that is there."""
    index = positions[:, None, :, None].expand_as(k)
    keys = entries[0].scatter_(2, index, k.to(entries.dtype))[:, :, : mask.shape[-1]]
    values = entries[1].scatter_(2, index, v.to(entries.dtype))[:, :, : mask.shape[-1]]
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, keys, values, attn_mask=mask, enable_gqa=True)
    return attend_folded(q, keys, values, mask)


def attend_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Masked grouped-query attention, with the heads of each group as further queries of its one key-value head.

    A GPU's memory-efficient kernel takes a mask but no grouped heads. This reaches it without a copy of the cache.
    """
    if q.shape[2] > 1:  # The mask of a single query broadcasts.
        mask = mask.repeat(1, 1, q.shape[1] // k.shape[1], 1)
    folded = q.reshape(*k.shape[:2], -1, q.shape[3])
    return F.scaled_dot_product_attention(folded, k, v, attn_mask=mask).reshape(q.shape)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE, pairing entry i with entry i + D/2. The first half of `sin` is already negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)  # The tables stay float32.


class Attention(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        width, self.head_width, bias = shape.width, shape.head_width, shape.qkv_bias
        self.q_proj = Linear(width, shape.heads * self.head_width, bias)
        self.k_proj = Linear(width, shape.kv_heads * self.head_width, bias)
        self.v_proj = Linear(width, shape.kv_heads * self.head_width, bias)
        self.o_proj = Linear(shape.heads * self.head_width, width, bias=False)
        self.q_norm = RMSNorm(self.head_width, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_width, shape.norm_eps) if shape.qk_norm else nn.Identity()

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
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = SwiGLU(shape.width, shape.mlp_width)
        self.dropout = nn.Dropout(shape.dropout)
        # Each block starts as the identity, so a deep model needs no long warmup.
        nn.init.zeros_(self.self_attn.o_proj.weight)
        nn.init.zeros_(self.mlp.down_proj.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), cos, sin, attend))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class GPT(Network):
    """A pre-norm transformer with RMSNorm, RoPE, QK-norm, grouped-query attention and SwiGLU."""

    cos: Tensor
    sin: Tensor
    max_positions: int
    widens_matrices = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.shape = shape = GPTShape.of(config)
        self.max_positions = config.positions
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.width)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.lm_head = None if shape.tied else Linear(shape.width, shape.vocab_size, bias=False)

        cos, sin = rope_tables(shape.head_width, shape.rope_base, config.rope_scaling, config.positions)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))

    def initialize_tuned(self) -> None:
        from tokenloom.models.gpt.induction import initialize_induction  # It imports this module.

        initialize_induction(self)

    def new_state(self, rows: int, capacity: int) -> KVCache:
        size = (len(self.layers), 2, rows, self.shape.kv_heads, capacity, self.shape.head_width)
        return KVCache(self.norm.weight.new_zeros(size), [0] * rows)

    def transform(self, x: Tensor, state: KVCache | None = None) -> tuple[Tensor, KVCache | None]:
        """A KV cache from `new_state` is continued, and updated in place."""
        x, time = x.to(self.norm.weight.dtype), x.shape[1]
        end = time + (max(state.lengths) if state else 0)
        require(end <= self.max_positions, f"{end} tokens do not fit a context of {self.max_positions}.")
        if state:
            starts = state.lengths
            state.lengths = [length + time for length in state.lengths]
            if not any(starts):
                stores = [partial(attend_and_store, entries=cache) for cache in state.entries]
                return self._decode(x, self.cos[:time], self.sin[:time], stores), state
            positions = torch.tensor(starts, device=x.device)[:, None] + torch.arange(time, device=x.device)
            return self.transform_at(x, positions, state.entries, end), state
        if self.fused:
            from tokenloom.models.gpt.fused import fused_transform  # numba takes a while to import.

            return fused_transform(self, x), None
        cos, sin = self.cos[:time], self.sin[:time]
        for block in self.layers:
            x = self.run_block(block, x, cos, sin, attend_causally)
        return self.norm(x), None

    def run_block(self, block: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.recompute and self.training:
            return checkpoint(block, *arguments, use_reentrant=False)
        return block(*arguments)

    def transform_at(self, x: Tensor, positions: Tensor, entries: Tensor, end: int) -> Tensor:
        """The trunk for tokens at `positions` (B, T), which attend to the first `end` slots of a KV cache."""
        mask = torch.arange(end, device=x.device) <= positions[:, None, :, None]  # (B, 1, T, end)
        attends = [partial(attend_cached, entries=cache, positions=positions, mask=mask) for cache in entries]
        return self._decode(x.to(self.norm.weight.dtype), self.cos[positions], self.sin[positions], attends)

    def _decode(self, x: Tensor, cos: Tensor, sin: Tensor, attends: Sequence[Attend]) -> Tensor:
        for block, attend in zip(self.blocks, attends, strict=True):
            # Call `forward` itself: a block that was compiled for training would recompile for each length.
            x = block.forward(x, cos, sin, attend)
        return self.norm(x)

    def fast_decode_step(self) -> DecodeStep | None:
        """Compiled kernels for float32 on a CPU, and CUDA graphs on a GPU."""
        if self.norm.weight.is_cuda and self._is_plain():
            from tokenloom.models.gpt.cuda_graph import CudaGraphStep

            return CudaGraphStep(self)
        if not self._fits_cpu_step():
            return None
        from tokenloom.models.gpt.cpu_step import CpuStep  # numba takes a while to import.

        return CpuStep(self)

    def cpu_transform(self) -> CpuTransform | None:
        if not self._fits_cpu_step():
            return None
        from tokenloom.models.gpt.cpu_step import CpuStep

        return CpuStep(self).transform

    def _fits_cpu_step(self) -> bool:
        return self.norm.weight.is_cpu and self.embed_tokens.weight.dtype == torch.float32 and self._is_plain()

    def _is_plain(self) -> bool:
        """Whether a fast step computes what `forward` does. It would bypass hooks, replaced layers and dropout."""
        projections = [module for name, module in self.named_modules() if name.endswith("_proj")]
        hooked = any(module._forward_hooks for module in self.modules())  # noqa: SLF001 (PyTorch has no getter.)
        unchanged = all(type(module) is Linear for module in projections) and not hooked
        return unchanged and not self.training
