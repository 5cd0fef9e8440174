"""From settings to a network."""

import numpy as np
import torch
from torch import nn

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import ModelConfig, resolve_model
from tokenloom.models.gpt.network import GPT
from tokenloom.models.lstm.network import LSTM
from tokenloom.models.policy import PolicyNetwork

MODELS = {"gpt": GPT, "lstm": LSTM}


def build_policy(
    config: ModelConfig, seed: int, meanings: np.ndarray, motion: bool, widths: tuple[int, int]
) -> PolicyNetwork:
    """As `build_model`, with what `PolicyNetwork` adds."""
    trunk = build_model(config, seed)
    assert isinstance(trunk, GPT | LSTM)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + 1)
        return PolicyNetwork(trunk, meanings, motion, widths)


def build_model(config: ModelConfig, seed: int = 0) -> nn.Module:
    """A new network on the CPU. Its weights depend on `seed` alone, and no random state moves."""
    require(config.vocab_size, "model.vocab_size is needed to build a model without a tokenizer.")
    config = resolve_model(config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return MODELS[config.kind or "gpt"](config)


def pick_device(name: str | None) -> torch.device:
    """The named device, or CUDA where there is one and otherwise the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type != "cpu":
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:160]
        raise InputError(f"The device {name!r} cannot be used here: {reason}. Try --device cpu.") from None
    return device
