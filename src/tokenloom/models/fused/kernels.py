"""The compiled passes between the matmuls of a transformer, forward and backward. Each computes in float32.

Shapes: N tokens, W width, B batch, T time, K key-value heads, G query heads for each of those, D head width.
"""

import numpy as np

from tokenloom.core.jit import compiler
from tokenloom.core.scalars import Array, dot, exp, f32, i32, largest, read, total, weighted_dot, write

# A loop that writes has a vector and a scalar version, and the addresses of its arrays decide which one runs. Under
# fastmath the two would round differently. So only the sums may be reordered, in loops of their own that only read.
jit = compiler()


@jit
def rms_norm(x: Array, weight: Array, eps: np.float32, out: Array) -> None:
    width = len(weight)
    for row in range(len(x)):
        values, result = x[row], out[row]
        shrink = f32(1) / np.sqrt(dot(values, values) / f32(width) + eps)
        for j in range(width):
            write(result, j, values[j] * shrink * weight[j])


@jit
def rms_norm_backward(
    x: Array, weight: Array, eps: np.float32, grad: Array, residual: Array, grad_x: Array, grad_weight: Array
) -> None:
    """`residual` is the gradient that reaches x around the norm. `grad_weight` is added to."""
    width = len(weight)
    for row in range(len(x)):
        values, grads, around, result = x[row], grad[row], residual[row], grad_x[row]
        shrink = f32(1) / np.sqrt(dot(values, values) / f32(width) + eps)
        along = weighted_dot(grads, values, weight) * shrink * shrink / f32(width)
        for j in range(width):
            result[j] = around[j] + shrink * (read(grads, j) * weight[j] - along * values[j])
        for j in range(width):
            grad_weight[j] += read(grads, j) * values[j] * shrink


@jit
def rotate_heads(qkv: Array, first: int, weight: Array, eps: np.float32, cos: Array, sin: Array, out: Array) -> None:
    """QK-norm and RoPE for the heads of qkv (B, T, heads, D) from `first` on, into out (B, K, T, G, D).

    The tables are (T, D/2). An `eps` of 0 stands for no norm.
    """
    batch, kv_heads, time, group, width = out.shape
    half = width // 2
    for b, t in np.ndindex(batch, time):
        for k, g in np.ndindex(kv_heads, group):
            values, result = qkv[b, t, first + k * group + g], out[b, k, t, g]
            shrink = f32(1) / np.sqrt(dot(values, values) / f32(width) + eps) if eps else f32(1)
            upper, upper_result, upper_weight = values[half:], result[half:], weight[half:]
            for j in range(half):
                low, high = read(values, j) * shrink * weight[j], read(upper, j) * shrink * upper_weight[j]
                write(result, j, low * cos[t, j] - high * sin[t, j])
                write(upper_result, j, high * cos[t, j] + low * sin[t, j])


@jit
def rotate_heads_backward(
    qkv: Array,
    first: int,
    weight: Array,
    eps: np.float32,
    cos: Array,
    sin: Array,
    grad: Array,
    grad_qkv: Array,
    grad_weight: Array,
) -> None:
    batch, kv_heads, time, group, width = grad.shape
    half, unrotated = width // 2, np.empty(width, np.float32)
    upper = unrotated[half:]
    for b, t in np.ndindex(batch, time):
        for k, g in np.ndindex(kv_heads, group):
            head, grads = first + k * group + g, grad[b, k, t, g]
            values, result, upper_grads = qkv[b, t, head], grad_qkv[b, t, head], grads[half:]
            for j in range(half):
                low, high = read(grads, j), read(upper_grads, j)
                unrotated[j], upper[j] = low * cos[t, j] + high * sin[t, j], high * cos[t, j] - low * sin[t, j]
            shrink = f32(1) / np.sqrt(dot(values, values) / f32(width) + eps) if eps else f32(1)
            along = weighted_dot(unrotated, values, weight) * shrink * shrink / f32(width) if eps else f32(0)
            for j in range(width):
                write(result, j, shrink * (unrotated[j] * weight[j] - along * read(values, j)))
                grad_weight[j] += unrotated[j] * read(values, j) * shrink


@jit
def causal_softmax(scores: Array, group: int, scale: np.float32) -> None:
    """In place, for scores (heads, queries × G, keys). The queries are those of the last positions among the keys."""
    heads, rows, keys = scores.shape
    weights = np.empty(keys, np.float32)
    for head, row in np.ndindex(heads, rows):
        values, last = scores[head, row], i32(keys - rows // group + row // group)
        best = largest(values[: last + 1])
        for j in range(keys):  # A loop over whole vectors is faster than one that ends at the diagonal.
            weights[j] = exp((read(values, j) - best) * scale) * f32(i32(j) <= last)
        share = f32(1) / total(weights)
        for j in range(keys):
            write(values, j, weights[j] * share)


@jit
def softmax_backward(probabilities: Array, grad: Array, scale: np.float32) -> None:
    """Turn the gradient of the probabilities into that of the scores, in place."""
    heads, rows, keys = grad.shape
    for head, row in np.ndindex(heads, rows):
        own, grads = probabilities[head, row], grad[head, row]
        mean = dot(own, grads)
        for j in range(keys):
            write(grads, j, read(own, j) * (read(grads, j) - mean) * scale)


@jit
def swiglu(gate_up: Array, out: Array) -> None:
    """Each row of `gate_up` has the gates, and then the values that they scale."""
    width = out.shape[1]
    for row in range(len(out)):
        gates, ups, result = gate_up[row, :width], gate_up[row, width:], out[row]
        for j in range(width):
            gate = read(gates, j)
            write(result, j, gate * read(ups, j) / (f32(1) + exp(-gate)))


@jit
def swiglu_backward(gate_up: Array, grad: Array, out: Array) -> None:
    width = grad.shape[1]
    for row in range(len(grad)):
        gates, ups, grads = gate_up[row, :width], gate_up[row, width:], grad[row]
        grad_gates, grad_ups = out[row, :width], out[row, width:]
        for j in range(width):
            gate = read(gates, j)
            sigmoid = f32(1) / (f32(1) + exp(-gate))
            through = read(grads, j) * sigmoid
            write(grad_ups, j, through * gate)
            write(grad_gates, j, through * read(ups, j) * (f32(1) + gate * (f32(1) - sigmoid)))


@jit
def cross_entropy(logits: Array, targets: Array, losses: Array, shares: Array) -> None:
    """Give each row's loss, and overwrite its logits so that, times its share, they are the gradient of that loss."""
    for row in range(len(logits)):
        values, target = logits[row], targets[row]
        best, own = largest(values), read(values, target)
        for j in range(len(values)):
            write(values, j, exp(read(values, j) - best))
        normalizer = total(values)
        write(values, target, read(values, target) - normalizer)
        losses[row], shares[row] = np.log(normalizer) + (best - own), f32(1) / normalizer
