"""LoRA (low-rank adaptation): a frozen linear layer plus the trainable product of two thin matrices, B @ A."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.core.errors import InputError, require, suggest
from tokenloom.models.config import DEFAULT_TARGETS, LoraConfig
from tokenloom.models.layers import TrainableTokens, is_transposed, linear
from tokenloom.models.network import Network, find_linear_layers, find_token_tables

ADAPTER_SUFFIXES = (".lora_A", ".lora_B", ".lora_rows")


class LoraLinear(nn.Module):
    """The adapter is float32, whatever the dtype of the layer."""

    def __init__(self, base: nn.Module, config: LoraConfig, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = cast(Tensor, base.weight)
        self.bias = cast(Tensor | None, base.bias)
        self.config = config
        self.is_transposed = is_transposed(base)
        outputs, inputs = _matrix(base).shape
        bound = 1 / math.sqrt(inputs)
        self.lora_A = nn.Parameter(torch.empty(config.rank, inputs).uniform_(-bound, bound, generator=generator))
        self.lora_B = nn.Parameter(torch.zeros(outputs, config.rank))

    def forward(self, x: Tensor) -> Tensor:
        dropped = F.dropout(x, self.config.dropout, self.training)
        if not torch.is_autocast_enabled(x.device.type):
            dropped = dropped.float()
        narrow = linear(dropped, self.lora_A) * self.config.scale
        y = linear(x, self.weight.T if self.is_transposed else self.weight, self.bias)
        return y + linear(narrow, self.lora_B).to(y.dtype)


def add_adapters(model: nn.Module, config: LoraConfig, tokens: Sequence[int], seed: int) -> None:
    """Freeze all but the embeddings of `tokens`, and add adapters. B starts at zero, so they change nothing yet."""
    if not isinstance(model, Network) or not (layers := model.lora_layers(DEFAULT_TARGETS)):
        raise InputError("LoRA is for a transformer on text or chats.")
    names = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    chosen = () if set(config.targets) == set(DEFAULT_TARGETS) else config.targets
    for name in chosen:
        require(
            name in names,
            f"lora.targets names {name!r}, which is no linear layer of this model's blocks. Leave the setting out "
            f"to adapt them all. {suggest(name, names)}",
        )
    generator = torch.Generator().manual_seed(seed)
    for name, module in _targets(model.requires_grad_(False), config).items():
        model.set_submodule(name, LoraLinear(module, config, generator))
    rows: dict[Any, nn.Parameter] = {}
    for name, table in (model.token_tables() if tokens else {}).items():
        dtype = torch.float32 if model.widens_matrices else cast(Tensor, table.weight).dtype
        model.set_submodule(name, trained := TrainableTokens(table, tokens, dtype))
        ids = torch.tensor([tokens], device=trained.weight.device)
        inputs = trained.weight[ids].to(dtype) if trained.is_head else ids
        is_plain = torch.allclose(table(inputs).float(), trained.to(ids.device)(inputs).float(), 0.02, 0.02)
        require(is_plain, f"LoRA cannot train added tokens in a {type(table).__name__}. Train all the weights.")
        trained.lora_rows = rows.setdefault(table.weight, trained.lora_rows)  # Tied tables stay tied.


@torch.no_grad()
def merge_adapters(model: nn.Module, config: LoraConfig, tokens: Sequence[int], saved: Mapping[str, Tensor]) -> None:
    """Merge a LoRA's checkpoint into a model that has no adapters. Whatever else it has trained replaces the base's."""
    state = model.state_dict()
    for name, tensor in saved.items():
        if not name.endswith(ADAPTER_SUFFIXES):
            require(name in state and state[name].shape == tensor.shape, f"The trained {name} does not fit its base.")
            state[name].copy_(tensor)
    for name, module in _targets(model, config).items():
        a, b = (saved.get(f"{name}.lora_{which}") for which in "AB")
        weight = _matrix(module)
        if a is None or b is None or (a.shape, b.shape) != ((config.rank, weight.shape[1]), (len(weight), config.rank)):
            raise InputError(f"The adapter of {name} is missing, or does not fit its base.")
        weight.copy_(
            weight.float().addmm_(b.to(weight.device).float(), a.to(weight.device).float(), alpha=config.scale)
        )
    tables = model.token_tables() if isinstance(model, Network) else find_token_tables(model)
    for name in [name for name in tables if tokens and f"{name}.weight" in state]:  # A tied head is not there.
        rows, weight = saved.get(f"{name}.lora_rows"), state[f"{name}.weight"]
        fits = rows is not None and rows.shape == (len(tokens), weight.shape[1])
        if rows is None or not (fits and 0 <= min(tokens) <= max(tokens) < len(weight)):
            raise InputError(f"The trained tokens of {name} are missing, or do not fit its base.")
        weight[list(tokens)] = rows.to(weight)


def _matrix(layer: nn.Module) -> Tensor:
    """The weight of a linear layer as (outputs, inputs)."""
    weight = cast(Tensor, layer.weight)
    return weight.T if is_transposed(layer) else weight


def _targets(model: nn.Module, config: LoraConfig) -> dict[str, nn.Module]:
    if isinstance(model, Network):
        return model.lora_layers(config.targets)
    return find_linear_layers(model, config.targets)
