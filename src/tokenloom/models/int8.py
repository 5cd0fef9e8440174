"""Weight-only int8 quantization, with which decoding on a CPU needs a quarter of the memory traffic."""

import torch
from torch import nn


@torch.no_grad()
def quantize_int8(model: nn.Module) -> None:
    """Quantize every matrix in place, symmetrically with a scale for each row, and keep the integers for decoding.

    The float weights take the same values, so prompts and `eval` see the model that decoding does.
    """
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            scales = module.weight.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / 127
            levels = (module.weight / scales).round_()
            module.register_buffer("levels", levels.to(torch.int8), persistent=False)
            module.register_buffer("scales", scales.flatten(), persistent=False)
            module.weight.copy_(levels.mul_(scales))
