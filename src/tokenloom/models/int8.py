"""Weights rounded to 8 bits, which a CPU decodes from in a quarter of the memory traffic."""

import torch
from torch import nn


@torch.no_grad()
def round_to_int8(model: nn.Module) -> None:
    """Round each row of every matrix to 255 levels, in place, and keep the integers beside it for decoding.

    The float weights take the same values, so prompts and `eval` see the model that decoding does.
    """
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            scales = module.weight.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / 127
            levels = (module.weight / scales).round_()
            module.register_buffer("levels", levels.to(torch.int8), persistent=False)
            module.register_buffer("scales", scales.flatten(), persistent=False)
            module.weight.copy_(levels.mul_(scales))
