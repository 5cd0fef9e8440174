"""Building a network from its settings, and choosing the device for it."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import get_family, resolve_model
from tokenloom.models.network import Network
from tokenloom.models.policy import PolicyNetwork


def build_model(config: ModelConfig, seed: int = 0) -> Network:
    """A newly initialized network on the CPU. Its weights depend on `seed` alone, and no global random state moves."""
    require(config.vocab_size, "model.vocab_size is needed to build a model without a tokenizer.")
    with _seeded(seed):
        return get_family(config.kind).network_class()(resolve_model(config))


def build_policy(
    config: ModelConfig, seed: int, meanings: np.ndarray, motion: bool, widths: tuple[int, int]
) -> PolicyNetwork:
    """A network of any family as the trunk of a `PolicyNetwork`, which describes the other arguments."""
    trunk = build_model(config, seed)
    with _seeded(seed + 1):
        return PolicyNetwork(trunk, meanings, motion, widths)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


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
