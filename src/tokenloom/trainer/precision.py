"""Mixed precision, determinism and compilation: the switches that decide which kernels run, and so the bits."""

import contextlib
import os
import platform
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from tokenloom.config.resolved import ResolvedConfig
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.resources import cpu_has_fast_bfloat16, is_onednn_faster, keeping_freed_memory
from tokenloom.models import fused, onednn
from tokenloom.models.build import has_native_bfloat16
from tokenloom.models.network import Network


@contextlib.contextmanager
def kernel_settings(config: TrainConfig, device: torch.device) -> Iterator[None]:
    """Set a run's threads and deterministic algorithms. The caller gets its own back, and its random state."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        assert config.threads
        torch.set_num_threads(config.threads)
        stack.enter_context(keeping_freed_memory())
        kernels = config.train.kernels
        stack.enter_context(onednn.preferring(kernels == "onednn" or (kernels == "fused" and is_onednn_faster())))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_setting(torch.backends.cudnn, "benchmark", not config.train.exact))
            if config.train.exact:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic with it.
                stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
                torch.set_deterministic_debug_mode("error")
                # That mode would also fill new tensors with NaN before they are written, in a kernel for each.
                stack.enter_context(_setting(torch.utils.deterministic, "fill_uninitialized_memory", False))
        yield


@contextlib.contextmanager
def _setting(module: object, name: str, value: bool) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def configure_blocks(model: nn.Module, config: ResolvedConfig, device: torch.device) -> None:
    """Turn on recomputation, the fused kernels or torch.compile. Compiling by block takes the time of one."""
    networks = [module for module in model.modules() if isinstance(module, Network) and module.blocks]
    require(
        networks or not (config.compile or config.recompute), "train.compile and train.recompute are for a transformer."
    )
    set_fused(model, is_fused(config, device))
    for network in networks:
        network.set_recompute(config.recompute)
        if config.compile:
            for block in network.blocks:
                # Shapes are dynamic from the start, or the bits would depend on which shapes a worker had met.
                block.compile(dynamic=config.exact or None, options={"deterministic": config.exact})


def set_fused(model: nn.Module, is_on: bool) -> None:
    for module in model.modules():
        if isinstance(module, Network):
            module.fused = is_on


def is_fused(config: ResolvedConfig, device: torch.device) -> bool:
    return config.kernels == "fused" and device.type == "cpu"


def uses_bfloat16(config: ResolvedConfig, device: torch.device) -> bool:
    is_faster = has_native_bfloat16(device) or (is_fused(config, device) and cpu_has_fast_bfloat16())
    return config.precision == "bfloat16" or (config.precision == "auto" and is_faster)


def autocast(config: ResolvedConfig, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Mixed precision. bfloat16 has the range of float32, so it needs no loss scaling and no state."""
    return torch.autocast(device.type, torch.bfloat16) if uses_bfloat16(config, device) else contextlib.nullcontext()


def describe_environment(config: ResolvedConfig, device: torch.device) -> dict[str, str]:
    """What the bits depend on beside the data and the settings."""
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{device.type} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    environment = {"torch": f"PyTorch {torch.__version__}", "device": kind}
    if is_fused(config, device):
        import llvmlite.binding
        import numba

        dtype = "bfloat16" if uses_bfloat16(config, device) else "float32"
        target = llvmlite.binding.get_host_cpu_name()
        environment["kernels"] = f"fused kernels {fused.VERSION} in {dtype} (numba {numba.__version__} for {target})"
    return environment
