"""Building a network from its settings, and choosing the device for it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
import torch
from torch import nn

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import get_family, resolve_model
from tokenloom.models.network import Network
from tokenloom.models.policy import PolicyNetwork
from tokenloom.models.vision import Vision

OwnNetwork = nn.Module | Callable[[int], nn.Module]
"""A user's module, or a model factory: a function from the vocabulary size to a module."""


def build_model(config: ModelConfig, seed: int = 0) -> Network:
    """A newly initialized network on the CPU. Its weights depend on `seed` alone, and no global random state moves."""
    require(config.vocab_size, "model.vocab_size is needed to build a model without a tokenizer.")
    with _seeded(seed):
        return get_family(config.kind).network_class()(resolve_model(config))


def own_network(given: OwnNetwork, vocab_size: int | None, seed: int = 0) -> nn.Module:
    """A user's module, or the one that their factory builds for this vocabulary."""
    if isinstance(given, nn.Module):
        return given
    require(vocab_size, "A model factory needs the vocabulary size. Without a tokenizer, set model.vocab_size.")
    with _seeded(seed):
        model = given(cast(int, vocab_size))
    require(isinstance(model, nn.Module), f"The model factory must return a torch.nn.Module, not {model!r:.60}.")
    return model


def changed_class(model: nn.Module) -> str | None:
    """The class name of a network that has a family's settings, but is not the network which those build.

    That is a subclass, or a network with a replaced layer or `forward`. Hooks are taken to observe only.
    """
    config = getattr(model, "config", None)
    if not isinstance(config, ModelConfig) or not config.kind:
        return None
    with torch.device("meta"):
        stock = build_model(config)
    layers = [module for module in model.modules() if not hasattr(module, "_orig_mod")]  # Less torch.compile's.
    same_layers = list(map(type, layers)) == list(map(type, stock.modules()))
    packages = {getattr(layer.forward, "__module__", "").partition(".")[0] for layer in layers}
    return None if same_layers and packages <= {"tokenloom", "torch"} else type(model).__name__


def build_policy(
    config: ModelConfig,
    seed: int,
    meanings: np.ndarray,
    motion: bool,
    widths: tuple[int, int],
    vision: Vision | None,
) -> PolicyNetwork:
    """A network of any family as the trunk of a `PolicyNetwork`, which describes the other arguments."""
    trunk = build_model(config, seed)
    with _seeded(seed + 1):
        return PolicyNetwork(trunk, meanings, motion, widths, vision)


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
