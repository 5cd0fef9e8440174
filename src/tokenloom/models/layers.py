"""Linear layers and RMSNorm as PyTorch has them, with quicker kernels for float32 on x86 CPUs."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# PyTorch's own float32 products go to MKL, which has half the speed of oneDNN on AMD processors.
_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_FEWEST_PRODUCTS = 1 << 20  # Below this, oneDNN's cost for each call outweighs its speed.


def _eager_cpu(x: Tensor) -> bool:
    """Compilers, tracers and autocast get the stock operations, which they know."""
    stock = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu")
    return x.is_cpu and x.dtype == torch.float32 and not stock


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for two matrices, without a gradient."""
    if _ONEDNN and len(x) * weight.numel() >= _FEWEST_PRODUCTS and _eager_cpu(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (to_x, to_weight) = context.saved_tensors, context.needs_input_grad
        if torch.is_grad_enabled():  # A gradient of the gradient.
            return grad @ weight, grad.T @ x
        return product(grad, weight.T) if to_x else None, product(grad.T, x.T) if to_weight else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_ONEDNN and _eager_cpu(x) and x.numel() * len(weight) >= _FEWEST_PRODUCTS):
        return F.linear(x, weight, bias)
    y = _Product.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _Normalize(torch.autograd.Function):
    """Five passes over the activations in all, where autograd through PyTorch's formula takes twice as many."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        shrink = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        unit = x * shrink
        context.save_for_backward(unit, shrink, weight)
        return unit * weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, shrink, weight = context.saved_tensors
        both = grad * unit
        along = (both @ weight)[..., None]
        to_x = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(shrink)
        return to_x, both.flatten(0, -2).sum(0), None


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _Normalize.apply(x, self.weight, self.eps) if _eager_cpu(x) else super().forward(x)
