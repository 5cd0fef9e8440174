"""One decoding step of a GPT on the CPU, compiled by numba. It equals `GPT.forward` on a few tokens a row."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenloom.models.cpu_ops import Array, Matrix, add_product, as_matrix, as_numpy, exp, jit, product, threads_for
from tokenloom.models.gpt.network import GPT, KVCache


@jit
def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    out = np.empty_like(x)
    for row in range(len(x)):
        total = np.float32(0)
        for j in range(len(weight)):
            total += x[row, j] * x[row, j]
        shrink = np.float32(1 / math.sqrt(total / len(weight) + eps))
        for j in range(len(weight)):
            out[row, j] = x[row, j] * shrink * weight[j]
    return out


@jit
def _rotated_heads(x: Array, bias: Array, norm: Array, eps: float, cos: Array, sin: Array) -> Array:
    """One row's queries or keys as (heads, D), rotated. The bias and the norm are empty where there is none."""
    for j in range(len(bias)):
        x[j] += bias[j]
    heads, half = x.reshape(-1, len(cos)), len(cos) // 2
    heads = _rms_norm(heads, norm, eps) if len(norm) else heads
    for head in range(len(heads)):
        for j in range(half):
            a, b = heads[head, j], heads[head, j + half]
            heads[head, j], heads[head, j + half] = a * cos[j] + b * sin[j], b * cos[j] - a * sin[j]
    return heads


@jit
def _attend(query: Array, keys: Array, values: Array, count: int, out: Array) -> None:
    scores, best, total = np.empty(count, np.float32), np.float32(-np.inf), np.float32(0)
    for t in range(count):
        score = np.float32(0)
        for j in range(len(query)):
            score += query[j] * keys[t, j]
        scores[t] = score / np.float32(math.sqrt(len(query)))
        best = max(best, scores[t])
    for t in range(count):
        scores[t] = exp(scores[t] - best)
        total += scores[t]
    for t in range(count):
        weight = scores[t]
        for j in range(len(query)):
            out[j] += weight * values[t, j]
    for j in range(len(query)):
        out[j] /= total


@jit
def _block(
    x: Array,
    matrices: tuple[Matrix, ...],
    vectors: tuple[Array, ...],
    eps: float,
    cache: Array,
    places: Array,
    cos: Array,
    sin: Array,
) -> None:
    """Add one layer to x (rows, width). `cache` is its part of `KVCache.entries`.

    `places` has each token's row in the KV cache, and its position. Tokens go in order, so they may be one sequence.
    """
    to_q, to_k, to_v, to_out, gate, up, down = matrices
    first_norm, second_norm, q_norm, k_norm, q_bias, k_bias, v_bias = vectors
    h = _rms_norm(x, first_norm, eps)
    q, k, v = product(to_q, h), product(to_k, h), product(to_v, h)
    mixed, width = np.zeros_like(q), cache.shape[-1]
    for row, (slot, at) in enumerate(places):
        queries = _rotated_heads(q[row], q_bias, q_norm, eps, cos[at], sin[at])
        keys = _rotated_heads(k[row], k_bias, k_norm, eps, cos[at], sin[at])
        for j in range(len(v_bias)):
            v[row, j] += v_bias[j]
        for head in range(len(keys)):
            for j in range(width):
                cache[0, slot, head, at, j], cache[1, slot, head, at, j] = keys[head, j], v[row, head * width + j]
        for head in range(len(queries)):
            shared, out = head * len(keys) // len(queries), mixed[row, head * width : (head + 1) * width]
            _attend(queries[head], cache[0, slot, shared], cache[1, slot, shared], at + 1, out)
    h = _rms_norm(add_product(to_out, mixed, x), second_norm, eps)
    gates, hidden = product(gate, h), product(up, h)
    for row in range(len(x)):
        for j in range(hidden.shape[1]):
            hidden[row, j] *= gates[row, j] / (np.float32(1) + exp(-gates[row, j]))
    add_product(down, hidden, x)


class CpuStep:
    """The step reads the model's own tensors, and so follows changes that are made to them in place."""

    max_prefill_tokens = 24  # PyTorch's matmuls are faster on a longer prompt.

    def __init__(self, model: GPT) -> None:
        self._layers = []
        for block in model.blocks:
            attention, mlp = block.self_attn, block.mlp
            reading = attention.q_proj, attention.k_proj, attention.v_proj
            matrices = *reading, attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
            norms = block.input_layernorm, block.post_attention_layernorm, attention.q_norm, attention.k_norm
            vectors = *(getattr(norm, "weight", None) for norm in norms), *(each.bias for each in reading)
            self._layers.append((tuple(map(as_matrix, matrices)), tuple(map(as_numpy, vectors))))
        self._embeddings = as_numpy(model.embed_tokens.weight)
        self._head = as_matrix(model.lm_head or model.embed_tokens)
        self._norm = as_numpy(model.norm.weight)
        self._eps = float(model.shape.norm_eps)
        self._cos = as_numpy(model.cos[:, 0])
        self._sin = as_numpy(model.sin[:, 0])
        self._largest = max(weights.size for weights, _ in (self._head, *self._layers[0][0]))

    def __call__(self, ids: Tensor, state: KVCache) -> tuple[Tensor, KVCache]:
        """The logits after the last of ids (rows, time)."""
        with threads_for(self._largest):
            logits = product(self._head, self._last_hidden(self._embeddings[ids.numpy()], state))
        return torch.from_numpy(logits[:, None]), state

    def transform(self, x: Array, state: KVCache) -> Array:
        """The trunk alone, as a `CpuTransform`."""
        with threads_for(self._largest):
            return self._last_hidden(x, state)

    def _last_hidden(self, x: Array, state: KVCache) -> Array:
        rows, time, width = x.shape
        entries = state.entries.numpy()
        assert rows == entries.shape[2] and max(state.lengths) + time <= min(entries.shape[4], len(self._cos))
        places = np.array(
            [(row, at) for row, length in enumerate(state.lengths) for at in range(length, length + time)]
        )
        x = x.reshape(-1, width)
        for arrays, cache in zip(self._layers, entries, strict=True):
            _block(x, *arrays, self._eps, cache, places, self._cos, self._sin)
        state.lengths = [length + time for length in state.lengths]
        return _rms_norm(x[time - 1 :: time].copy(), self._norm, self._eps)
