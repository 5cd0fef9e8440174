"""The autograd functions of a transformer on a CPU, with hand-written backward passes.

Matmuls and what lies between them have the dtype of autocast. The residual stream and the norms' weights stay float32.
Shapes: B batch, T time, N = B × T, W width, K key-value heads, G query heads for each of those, D head width.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from tokenloom.models.fused import kernels
from tokenloom.models.layers import matmul

_QUERY_BLOCK = 128  # Attention takes this many positions at a time, and skips the keys after them.
_MAX_KEPT_TIME = 512  # In a longer sequence, the attention probabilities are computed again instead of being kept.


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _run(kernel: Any, *arguments: Any) -> None:
    kernel(*(_array(each) if isinstance(each, Tensor) else each for each in arguments))


def _joined(weights: tuple[Tensor, ...]) -> Tensor:
    """The matrices as one, in the dtype of the matmuls."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    joined = torch.empty(sum(map(len, weights)), weights[0].shape[1], dtype=dtype)
    for part, weight in zip(joined.split(list(map(len, weights))), weights, strict=True):
        part.copy_(weight)
    return joined


def _norm(x: Tensor, weight: Tensor, eps: np.float32, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    _run(kernels.rms_norm, x, weight, eps, out)
    return out


def _norm_backward(x: Tensor, weight: Tensor, eps: np.float32, grad: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    grads = torch.empty_like(x), torch.zeros_like(weight)
    _run(kernels.rms_norm_backward, x, weight, eps, grad, residual, *grads)
    return grads


def _linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the weight in `x @ weight.T`."""
    return matmul(grad, weight.T), matmul(grad.T, x.T).float()


class Heads(NamedTuple):
    """What attention needs beside its weights. The RoPE tables are (T, D/2)."""

    kv_heads: int
    group: int
    width: int
    eps: np.float32
    """That of the QK-norm, or 0 for none."""
    cos: Tensor
    sin: Tensor


class Attention(Function):
    """x + o_proj(attention(norm(x))), for x (N, W), with one matmul for the queries, keys and values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, heads: Heads, eps: np.float32, bias: Tensor | None, *weights: Tensor) -> Tensor:
        norm, q_norm, k_norm, to_out, *to_qkv = weights
        time = len(heads.cos)
        kv_heads, group, width, *_ = heads
        batch = len(x) // time
        joined = _joined(tuple(to_qkv))
        to_out = _joined((to_out,))
        normed = _norm(x, norm, eps, joined.dtype)
        qkv = matmul(normed, joined) if bias is None else torch.addmm(bias.to(joined.dtype), normed, joined.T)
        qkv = qkv.view(batch, time, -1, width)

        q, k = (qkv.new_empty(batch, kv_heads, time, size, width) for size in (group, 1))
        _run(kernels.rotate_heads, qkv, 0, q_norm, *heads[3:], q)
        _run(kernels.rotate_heads, qkv, kv_heads * group, k_norm, *heads[3:], k)
        # The queries of a group are further rows of their one key-value head: (B × K, T × G, D).
        q, k, v = (each.reshape(batch * kv_heads, -1, width) for each in (q, k, qkv[:, :, -kv_heads:].transpose(1, 2)))
        mixed, kept = qkv.new_empty(batch, time, kv_heads, group, width), []
        for start, stop in _blocks(time):
            probabilities = _probabilities(q[:, start * group : stop * group], k[:, :stop], heads)
            block = torch.bmm(probabilities, v[:, :stop]).view(batch, kv_heads, -1, group, width)
            mixed[:, start:stop] = block.transpose(1, 2)
            kept += [probabilities] if time <= _MAX_KEPT_TIME else []
        mixed = mixed.view(len(x), -1)

        ctx.heads, ctx.eps, ctx.rows = heads, eps, list(map(len, to_qkv))
        ctx.save_for_backward(x, norm, q_norm, k_norm, joined, to_out, normed, qkv, q, k, v, mixed, *kept)
        return x + matmul(mixed, to_out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm, q_norm, k_norm, joined, to_out, normed, qkv, q, k, v, mixed, *kept = ctx.saved_tensors
        heads = ctx.heads
        grad = grad.contiguous()
        batch, time = qkv.shape[:2]
        kv_heads, group, width, *_ = heads
        grad_mixed, grad_to_out = _linear_backward(grad.to(mixed.dtype), mixed, to_out)
        grad_mixed = grad_mixed.view(batch, time, kv_heads, -1).transpose(1, 2).reshape(q.shape)

        grad_q = torch.empty_like(q)
        for number, (start, stop) in reversed(list(enumerate(_blocks(time)))):
            rows = slice(start * group, stop * group)
            probabilities = kept[number] if kept else _probabilities(q[:, rows], k[:, :stop], heads)
            grad_scores = torch.bmm(grad_mixed[:, rows], v[:, :stop].mT)
            _run(kernels.softmax_backward, probabilities, grad_scores, _scale(heads))
            grad_q[:, rows] = torch.bmm(grad_scores, k[:, :stop])
            to_keys = torch.bmm(grad_scores.mT, q[:, rows])
            to_values = torch.bmm(probabilities.mT, grad_mixed[:, rows])
            if stop == time:  # The last block reaches every key.
                grad_k, grad_v = to_keys, to_values
            else:
                grad_k[:, :stop] += to_keys
                grad_v[:, :stop] += to_values

        grad_qkv = torch.empty_like(qkv)
        grad_q_norm = torch.zeros_like(q_norm)
        grad_k_norm = torch.zeros_like(k_norm)
        grad_q, grad_k = (each.view(batch, kv_heads, time, -1, width) for each in (grad_q, grad_k))
        _run(kernels.rotate_heads_backward, qkv, 0, q_norm, *heads[3:], grad_q, grad_qkv, grad_q_norm)
        _run(kernels.rotate_heads_backward, qkv, kv_heads * group, k_norm, *heads[3:], grad_k, grad_qkv, grad_k_norm)
        grad_qkv[:, :, -kv_heads:] = grad_v.view(batch, kv_heads, time, width).transpose(1, 2)
        grad_qkv = grad_qkv.view(len(x), -1)
        grad_normed, grad_joined = _linear_backward(grad_qkv, normed, joined)
        grad_x, grad_norm = _norm_backward(x, norm, ctx.eps, grad_normed, grad)
        grad_bias = grad_qkv.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        grad_weights = grad_norm, grad_q_norm, grad_k_norm, grad_to_out, *grad_joined.split(ctx.rows)
        return grad_x, None, None, grad_bias, *grad_weights


def _blocks(time: int) -> list[tuple[int, int]]:
    return [(start, min(start + _QUERY_BLOCK, time)) for start in range(0, time, _QUERY_BLOCK)]


def _scale(heads: Heads) -> np.float32:
    return np.float32(1 / math.sqrt(heads.width))


def _probabilities(q: Tensor, k: Tensor, heads: Heads) -> Tensor:
    scores = torch.bmm(q, k.mT)
    _run(kernels.causal_softmax, scores, heads.group, _scale(heads))
    return scores


class SwiGLU(Function):
    """x + down_proj(swiglu(norm(x))), for x (N, W), with one matmul for the gate and the up projection."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: np.float32, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        joined, down = _joined((gate, up)), _joined((down,))
        normed = _norm(x, norm, eps, joined.dtype)
        gate_up = matmul(normed, joined)
        hidden = normed.new_empty(len(x), len(gate))
        _run(kernels.swiglu, gate_up, hidden)
        ctx.eps = eps
        ctx.save_for_backward(x, norm, joined, down, normed, gate_up, hidden)
        return x + matmul(hidden, down)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, norm, joined, down, normed, gate_up, hidden = ctx.saved_tensors
        grad = grad.contiguous()
        grad_hidden, grad_down = _linear_backward(grad.to(hidden.dtype), hidden, down)
        grad_gate_up = torch.empty_like(gate_up)
        _run(kernels.swiglu_backward, gate_up, grad_hidden, grad_gate_up)
        grad_normed, grad_joined = _linear_backward(grad_gate_up, normed, joined)
        grad_x, grad_norm = _norm_backward(x, norm, ctx.eps, grad_normed, grad)
        return grad_x, None, grad_norm, *grad_joined.chunk(2), grad_down


class HeadLoss(Function):
    """The cross-entropy of each row of `hidden @ weight.T`. The logits become their own gradient, in one pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        weight = _joined((weight,))
        logits = matmul(hidden.to(weight.dtype), weight)
        losses, shares = torch.empty(2, len(hidden))
        _run(kernels.cross_entropy, logits, targets.contiguous(), losses, shares)
        ctx.save_for_backward(hidden, weight, logits, shares)
        return losses.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, unscaled, shares = ctx.saved_tensors
        factors = (grad * shares)[:, None]  # Scaling the narrow side of each product saves a pass over the logits.
        grad_hidden, grad_weight = _linear_backward(unscaled, (hidden * factors).to(weight.dtype), weight)
        return grad_hidden * factors, grad_weight, None
