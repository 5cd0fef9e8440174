"""Building a network from its settings, and choosing the device for it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import convert
from tokenloom.models.config import Dtype, ModelConfig
from tokenloom.models.family import get_family, is_transformer, resolve_model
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


def build_tuned_model(config: ModelConfig, seed: int) -> Network:
    model = build_model(config, seed)
    with _seeded(seed + 1):
        model.initialize_tuned()
    return model


def empty_model(config: ModelConfig, device: torch.device, dtype: torch.dtype, frozen: bool = False) -> Network:
    """A network whose parameters are yet to be filled. None is initialized, and none ever exists in another dtype.

    A `frozen` network, the base of a LoRA, has only its matrices in `dtype` if its family can compute that way.
    """
    widens_matrices = get_family(config.kind).network_class().widens_matrices
    with _parameters_on_meta(), _default_dtype(torch.float32 if widens_matrices else dtype):
        model = build_model(config)
    allocated: dict[Tensor, nn.Parameter] = {}  # A tied parameter is in several modules.
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            is_kept = not meta.is_floating_point() or (frozen and widens_matrices and meta.ndim < 2)
            if meta not in allocated:
                empty = torch.empty(meta.shape, dtype=meta.dtype if is_kept else dtype, device=device)
                allocated[meta] = nn.Parameter(empty, meta.requires_grad)
            setattr(module, name, allocated[meta])
    return model.to(device)


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since those that are computed, such as RoPE tables, are in no file."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(cast(Any, to_meta))
    with hook, _WithoutInitializing():
        yield


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _WithoutInitializing(TorchFunctionMode):
    """Drawing numbers on the meta device does nothing, but imports the compiler, which takes a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = (kwargs or {}).get("tensor")
        if getattr(func, "__module__", None) == "torch.nn.init" and tensor is not None and tensor.is_meta:
            return tensor
        return func(*args, **(kwargs or {}))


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


def has_native_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def pick_dtype(name: str | None, device: torch.device, config: ModelConfig) -> torch.dtype:
    """The named dtype. By default a transformer is bfloat16 on a GPU, where its fused attention needs that."""
    if name is not None:
        return getattr(torch, convert(Dtype, name, "dtype"))
    return torch.bfloat16 if has_native_bfloat16(device) and is_transformer(config) else torch.float32
