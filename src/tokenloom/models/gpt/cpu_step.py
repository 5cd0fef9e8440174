"""One decoding step of a GPT on the CPU, compiled by numba. It equals `GPT.forward` on a few tokens a row.

In PyTorch, dispatch overhead takes most of such a step, and matrix-vector products fall far short of the memory
bandwidth. A matrix is a pair: its weights, float32 or int8, and a scale for each row.
"""

import math
import threading
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from tokenloom.models.gpt.network import GPT, KVCache

Array = np.ndarray
Matrix = tuple[Array, Array]

_BLOCK = 32  # Rows of a matrix that a thread takes at a time.
_PARALLEL_WEIGHTS = 1 << 17  # Threads share a matrix from this many weights on.
_LOCK = threading.Lock()  # Without OpenMP, numba's pool of threads aborts on two callers.
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
jit: Any = njit(**_OPTIONS)
threaded: Any = njit(**_OPTIONS, parallel=True)

# Starting numba's pool sets OpenMP's thread count, which PyTorch shares. So start it here, and restore the count.
_torch_threads = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_torch_threads)


@jit
def _add_rows(weights: Array, scales: Array, x: Array, out: Array, first: int, stop: int) -> None:
    """Four rows at once share each load of x, and keep four streams from memory going."""
    for i in range(first, stop, 4):
        w0, w1 = weights[i], weights[min(i + 1, stop - 1)]
        w2, w3 = weights[min(i + 2, stop - 1)], weights[min(i + 3, stop - 1)]
        for row in range(len(x)):
            s0 = s1 = s2 = s3 = np.float32(0)
            values = x[row]
            for j in range(len(values)):
                s0 += np.float32(w0[j]) * values[j]
                s1 += np.float32(w1[j]) * values[j]
                s2 += np.float32(w2[j]) * values[j]
                s3 += np.float32(w3[j]) * values[j]
            for k, total in enumerate((s0, s1, s2, s3)):
                if i + k < stop:
                    out[row, i + k] += total * scales[i + k]


@threaded
def _add_rows_in_parallel(weights: Array, scales: Array, x: Array, out: Array) -> None:
    for block in prange((len(weights) + _BLOCK - 1) // _BLOCK):
        first = np.int64(block) * _BLOCK
        _add_rows(weights, scales, x, out, first, min(first + _BLOCK, len(weights)))


@jit
def _add_product(matrix: Matrix, x: Array, out: Array) -> Array:
    if matrix[0].size >= _PARALLEL_WEIGHTS:
        _add_rows_in_parallel(matrix[0], matrix[1], x, out)
    else:
        _add_rows(matrix[0], matrix[1], x, out, 0, len(matrix[0]))
    return out


@jit
def _product(matrix: Matrix, x: Array) -> Array:
    return _add_product(matrix, x, np.zeros((len(x), len(matrix[0])), np.float32))


@jit
def _exp(x: float) -> np.float32:
    """exp(x) to float32's precision, in a form that vectorizes: a series for x / 256, squared 8 times."""
    r = min(max(np.float64(x), -80.0), 80.0) / 256
    y = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    for _ in range(8):
        y *= y
    return np.float32(y)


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
        scores[t] = _exp(scores[t] - best)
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
    q, k, v = _product(to_q, h), _product(to_k, h), _product(to_v, h)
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
    h = _rms_norm(_add_product(to_out, mixed, x), second_norm, eps)
    gates, hidden = _product(gate, h), _product(up, h)
    for row in range(len(x)):
        for j in range(hidden.shape[1]):
            hidden[row, j] *= gates[row, j] / (np.float32(1) + _exp(-gates[row, j]))
    _add_product(down, hidden, x)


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
            self._layers.append((tuple(map(_matrix, matrices)), tuple(map(_array, vectors))))
        self._embeddings, self._head = _array(model.embed_tokens.weight), _matrix(model.lm_head or model.embed_tokens)
        self._norm, self._eps = _array(model.norm.weight), float(model.shape.norm_eps)
        self._cos, self._sin = _array(model.cos[:, 0]), _array(model.sin[:, 0])
        self._parallel = any(weights.size >= _PARALLEL_WEIGHTS for weights, _ in (self._head, *self._layers[0][0]))

    def __call__(self, ids: Tensor, state: KVCache) -> tuple[Tensor, KVCache]:
        """The logits after the last of ids (rows, time)."""
        (rows, time), entries = ids.shape, state.entries.numpy()
        assert rows == entries.shape[2] and max(state.lengths) + time <= min(entries.shape[4], len(self._cos))
        places = np.array(
            [(row, at) for row, length in enumerate(state.lengths) for at in range(length, length + time)]
        )
        x = self._embeddings[ids.numpy().ravel()]
        with _LOCK:
            if self._parallel:
                numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            for arrays, cache in zip(self._layers, entries, strict=True):
                _block(x, *arrays, self._eps, cache, places, self._cos, self._sin)
            logits = _product(self._head, _rms_norm(x[time - 1 :: time].copy(), self._norm, self._eps))
        state.lengths = [length + time for length in state.lengths]
        return torch.from_numpy(logits[:, None]), state


def _array(tensor: Tensor | None) -> Array:
    return np.empty(0, np.float32) if tensor is None else tensor.detach().contiguous().numpy()


def _matrix(module: Any) -> Matrix:
    if hasattr(module, "levels"):
        return _array(module.levels), _array(module.scales)
    return _array(module.weight), np.ones(len(module.weight), np.float32)
