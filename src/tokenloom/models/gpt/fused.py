"""A GPT's trunk through the fused CPU kernels. They compute what `Block.forward` does without dropout."""

import numpy as np
import torch
from torch import Tensor

from tokenloom.models.fused.functions import Attention, Heads, SwiGLU
from tokenloom.models.gpt.network import GPT, Block


def fused_transform(model: GPT, x: Tensor) -> Tensor:
    """From embeddings (B, T, W) to final hidden states."""
    shape, half, time = model.shape, model.shape.head_width // 2, x.shape[1]
    cos, sin = (table[:time, 0, half:].contiguous() for table in (model.cos, model.sin))
    qk_eps = np.float32(shape.norm_eps if shape.qk_norm else 0)
    heads = Heads(shape.kv_heads, shape.heads // shape.kv_heads, shape.head_width, qk_eps, cos, sin)
    rows = x.flatten(0, 1).contiguous()
    for block in model.blocks:
        rows = model.run_block(_block, block, heads, np.float32(shape.norm_eps), rows)
    with torch.autocast("cpu", enabled=False):  # The norm is float32 either way, and has a faster kernel so.
        return model.norm(rows).view_as(x)


def _block(block: Block, heads: Heads, eps: np.float32, rows: Tensor) -> Tensor:
    attention, mlp = block.self_attn, block.mlp
    to_qkv = attention.q_proj, attention.k_proj, attention.v_proj
    bias = None if attention.q_proj.bias is None else torch.cat([each.bias for each in to_qkv])
    qk_norms = [norm.weight if heads.eps else torch.ones(heads.width) for norm in (attention.q_norm, attention.k_norm)]
    matrices = (each.weight for each in (attention.o_proj, *to_qkv))
    rows = Attention.apply(rows, heads, eps, bias, block.input_layernorm.weight, *qk_norms, *matrices)
    matrices = (each.weight for each in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    return SwiGLU.apply(rows, eps, block.post_attention_layernorm.weight, *matrices)
