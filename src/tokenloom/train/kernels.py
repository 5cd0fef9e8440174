"""PyTorch's process-wide switches that decide which kernels run, and so the bits."""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tokenloom.train.config import TrainConfig


@contextlib.contextmanager
def configured(config: TrainConfig, device: torch.device) -> Iterator[None]:
    """Set the threads and the determinism of a run. A caller gets its own back, and its random state."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.threads or 1)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = not config.train.exact
            if config.train.exact:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic with it.
                stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
                torch.set_deterministic_debug_mode("error")
        yield


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """bfloat16 has the range of float32, so it needs no loss scaling, and no state for that."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bfloat16" or (precision == "auto" and native):
        return torch.autocast(device.type, torch.bfloat16)
    return contextlib.nullcontext()
