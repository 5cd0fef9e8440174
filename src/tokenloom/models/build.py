"""From settings to a network."""

import torch
from torch import nn

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import ModelConfig, resolve_model
from tokenloom.models.gpt import GPT
from tokenloom.models.lstm import LSTM

MODELS = {"gpt": GPT, "lstm": LSTM}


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
