"""Layers that families share. Linear and RMSNorm are PyTorch's, with faster kernels for float32 on x86 CPUs."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.models import onednn

_MAX_WIDENED_ON_CPU = 1 << 20  # These many entries stay in the cache.
_MAX_WIDENED_ON_GPU = 1 << 26  # Smaller blocks would spend their time on kernel launches.


def _eager_cpu(x: Tensor) -> bool:
    """Compilers, tracers and autocast get the stock operations, which they know."""
    stock = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu")
    return x.is_cpu and x.dtype == torch.float32 and not stock


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for two matrices, without a gradient."""
    return onednn.matmul(x, weight) if _eager_cpu(x) and onednn.is_chosen(len(x) * weight.numel()) else x @ weight.T


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad
        if torch.is_grad_enabled():  # A double backward pass needs differentiable operations.
            return grad @ weight, grad.T @ x
        return matmul(grad, weight.T) if needs_x else None, matmul(grad.T, x.T) if needs_weight else None


class _WidenedMatmul(torch.autograd.Function):
    """A frozen bfloat16 matrix in a float32 product. Only a block of it is ever float32, and none is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        y, rows = x.new_empty(len(x), len(weight)), _block_rows(weight)
        for start in range(0, len(weight), rows):
            y[:, start : start + rows] = matmul(x, weight[start : start + rows].float())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        pairs = zip(grad.split(_block_rows(weight), dim=1), weight.split(_block_rows(weight)), strict=True)
        return reduce(Tensor.add_, (matmul(own.contiguous(), block.float().T) for own, block in pairs)), None


def _block_rows(weight: Tensor) -> int:
    return max(1, (_MAX_WIDENED_ON_CPU if weight.is_cpu else _MAX_WIDENED_ON_GPU) // weight.shape[1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_narrow_base = weight.dtype == torch.bfloat16 and not weight.requires_grad
    if is_narrow_base and x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type):
        y = _WidenedMatmul.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
        return y if bias is None else y + bias
    if not (_eager_cpu(x) and onednn.is_chosen(x.numel() * len(weight))):
        return F.linear(x, weight, bias)
    y = _Matmul.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def is_linear(module: nn.Module) -> bool:
    """Whether a module is one matrix product and no more. A subclass of `nn.Linear` may be a router, say."""
    return is_transposed(module) or type(module).__name__ in ("Linear", "FalconLinear")


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layer in transformers has a weight of (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


class TrainableTokens(nn.Module):
    """Frozen token embeddings, or a frozen output head, in which the rows of a few tokens are trained."""

    ids: Tensor
    slots: Tensor

    def __init__(self, table: nn.Module, ids: Sequence[int], dtype: torch.dtype) -> None:
        """`dtype` is that of the activations."""
        super().__init__()
        self.weight = weight = cast(Tensor, table.weight)
        self.bias = getattr(table, "bias", None)
        self.is_head = isinstance(table, nn.Linear)
        self.dtype = dtype
        self.scale = float(getattr(table, "embed_scale", 1.0))  # Gemma's embeddings are scaled as they are read.
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        slots = torch.full((len(weight),), -1).index_copy(0, self.ids, torch.arange(len(ids)))
        self.register_buffer("slots", slots, persistent=False)  # The row of `lora_rows` for each id, or -1.
        self.lora_rows = nn.Parameter(weight[self.ids].float())

    def forward(self, inputs: Tensor) -> Tensor:
        if self.is_head:
            return self.logits(inputs)
        slots = self.slots[inputs]
        trained = F.embedding(slots.clamp_min(0), self.lora_rows)
        return self.scale * torch.where(slots[..., None] >= 0, trained, F.embedding(inputs, self.weight)).to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self.weight)
        logits = logits.index_copy(-1, self.ids, linear(hidden.float(), self.lora_rows).to(logits.dtype))
        return logits if self.bias is None else logits + self.bias


class _FusedRMSNorm(torch.autograd.Function):
    """Five passes over the activations in all, where autograd through PyTorch's formula takes twice as many."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse_rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        unit = x * inverse_rms
        ctx.save_for_backward(unit, inverse_rms, weight)
        return unit * weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, inverse_rms, weight = ctx.saved_tensors
        both = grad * unit
        along = (both @ weight)[..., None]
        grad_x = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(inverse_rms)
        return grad_x, both.flatten(0, -2).sum(0), None


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _FusedRMSNorm.apply(x, self.weight, self.eps) if _eager_cpu(x) else super().forward(x)
