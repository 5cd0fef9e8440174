"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling for a longer context."""

import math

import torch
from torch import Tensor

from tokenloom.models.config import RopeScaling


def rope_tables(width: int, base: float, scaling: RopeScaling | None, positions: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines (positions, 1, width). The first half of the sines is negated."""
    size = scaling.attention_factor if scaling else 1.0
    angles = torch.outer(torch.arange(positions), rope_frequencies(width, base, scaling))[:, None]
    return size * torch.cat([angles.cos(), angles.cos()], -1), size * torch.cat([-angles.sin(), angles.sin()], -1)


def rope_frequencies(width: int, base: float, scaling: RopeScaling | None) -> Tensor:
    """The angle by which each of a head's width / 2 pairs turns from one position to the next."""
    frequencies = 1.0 / base ** (torch.arange(0, width, 2) / width)
    if scaling is None:
        return frequencies
    return torch.lerp(frequencies / scaling.factor, frequencies, _kept(scaling, frequencies, base))


def _kept(scaling: RopeScaling, frequencies: Tensor, base: float) -> Tensor:
    """The share of each frequency that stays unscaled. High frequencies, which turn often in the context, stay."""
    if scaling.kind == "linear":
        return torch.zeros_like(frequencies)
    if scaling.kind == "llama3":
        turns = frequencies * scaling.original_context / (2 * math.pi)
        return ((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns)).clamp(0, 1)
    first, last = (  # YaRN ramps over whole dimensions, not over turns.
        len(frequencies) * math.log(scaling.original_context / (2 * math.pi * turns), base)
        for turns in (scaling.high_turns, scaling.low_turns)
    )
    first = max(0, math.floor(first))
    last = min(2 * len(frequencies) - 1, math.ceil(last))
    return 1 - ((torch.arange(len(frequencies)) - first) / (last - first or 0.001)).clamp(0, 1)
