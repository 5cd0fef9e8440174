"""LoRA (low-rank adaptation): a frozen linear layer plus the trainable product of two thin matrices, B @ A."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import LoraConfig
from tokenloom.models.layers import TrainableTokens, linear
from tokenloom.models.network import Network, find_linear_layers


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, config: LoraConfig, generator: torch.Generator) -> None:
        super().__init__()
        self.weight, self.bias, self.config = base.weight, base.bias, config
        bound = 1 / math.sqrt(base.in_features)
        drawn = torch.empty(config.rank, base.in_features).uniform_(-bound, bound, generator=generator)
        self.lora_A = nn.Parameter(drawn)
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, config.rank))

    def forward(self, x: Tensor) -> Tensor:
        narrow = linear(F.dropout(x, self.config.dropout, self.training), self.lora_A) * self.config.scale
        return linear(x, self.weight, self.bias) + linear(narrow, self.lora_B)


def add_adapters(model: nn.Module, config: LoraConfig, tokens: Sequence[int], seed: int) -> None:
    """Freeze all but the embeddings of `tokens`, and add adapters. B starts at zero, so they change nothing yet."""
    require(isinstance(model, Network) and _targets(model, config), "LoRA is for a GPT on text or chats.")
    generator = torch.Generator().manual_seed(seed)
    for name, module in _targets(model.requires_grad_(False), config).items():
        model.set_submodule(name, LoraLinear(module, config, generator))
    for name, weight in _token_tables(model, tokens).items():
        setattr(model, name, TrainableTokens(weight, tokens))


@torch.no_grad()
def merge_adapters(model: nn.Module, config: LoraConfig, tokens: Sequence[int], adapters: Mapping[str, Tensor]) -> None:
    """Merge saved adapters into the weights of a model that has none."""
    for name, module in _targets(model, config).items():
        a, b = (adapters.get(f"{name}.lora_{which}") for which in "AB")
        shapes = (config.rank, module.in_features), (module.out_features, config.rank)
        if a is None or b is None or (a.shape, b.shape) != shapes:
            raise InputError(f"The adapter of {name} is missing, or does not fit its base.")
        module.weight.addmm_(b, a, alpha=config.scale)
    for name, weight in _token_tables(model, tokens).items():
        rows = adapters.get(f"{name}.lora_rows")
        if (
            rows is None
            or rows.shape != (len(tokens), weight.shape[1])
            or not 0 <= min(tokens) <= max(tokens) < len(weight)
        ):
            raise InputError(f"The trained tokens of {name} are missing, or do not fit its base.")
        weight[list(tokens)] = rows


def _token_tables(model: nn.Module, tokens: Sequence[int]) -> dict[str, Tensor]:
    """The matrices that have a row for each token, if any tokens are trained."""
    tables = {name: getattr(model, name, None) for name in ("embed_tokens", "lm_head")}
    return {name: table.weight for name, table in tables.items() if tokens and table is not None}


def _targets(model: nn.Module, config: LoraConfig) -> dict[str, nn.Linear]:
    if isinstance(model, Network):
        return model.lora_layers(config.targets)
    return find_linear_layers(model, config.targets)
