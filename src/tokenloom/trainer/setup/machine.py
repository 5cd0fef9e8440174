"""What this machine offers. It decides how many workers start, and never what they compute."""

import os
import sys
from pathlib import Path

from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.models.config import activation_bytes, count_parameters

_GPU_DRIVERS = ("nvidiactl", "dxg", "kfd")  # NVIDIA, WSL and ROCm.
_PROCESS_BYTES = 400e6
_BYTES_PER_PARAMETER = 24  # Weight, gradient, integer sum, and a share of the optimizer's state.


def check_machine(config: TrainConfig) -> None:
    """Refuse resolved settings that this machine cannot run."""
    if config.device not in (None, "cpu"):
        from tokenloom.models.build import pick_device

        pick_device(config.device)
    if devices := _count_accelerators(config.device):
        require(
            (config.workers or 1) <= devices,
            f"--workers {config.workers} needs a device for each, and there are {devices}. Or use --device cpu.",
        )
    else:
        need, memory = worker_bytes(config), _memory()
        require(
            need <= memory,
            f"Training this model takes about {need / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f} GB. "
            "Choose a smaller --model.size, --model.width or --train.micro-batch-size.",
        )


def choose_workers(config: TrainConfig, micro_batches: int) -> int:
    """As many as asked for, or as the cores or GPUs, the memory and the micro-batches allow."""
    room = _count_accelerators(config.device) or min(
        _cores() // (config.threads or 1), 0.8 * _memory() / worker_bytes(config)
    )
    # The fewest that take as few turns: 3 workers finish 4 micro-batches no sooner than 2.
    turns = -(-micro_batches // max(1, int(room)))
    return config.workers or -(-micro_batches // turns)


def _count_accelerators(device: str | None) -> int:
    """The devices that the setting allows. It spares the wait for PyTorch where there is no GPU driver."""
    if device not in (None, "cuda"):
        return int(device != "cpu")
    driver = sys.platform == "win32" or any(Path("/dev", name).exists() for name in _GPU_DRIVERS)
    if not driver:
        return 0
    import torch

    return torch.cuda.device_count()


def worker_bytes(config: TrainConfig) -> float:
    model = config.model
    if model.kind is None:
        return _PROCESS_BYTES
    examples = min(config.train.micro_batch_size or 1, config.train.batch_size or 1 << 62)
    return (
        _PROCESS_BYTES
        + (6 if config.lora.rank else _BYTES_PER_PARAMETER) * count_parameters(model)
        + examples * activation_bytes(model, config.train.recompute)
    )


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup("cpu.max")
    return min(cores, -(-quota[0] // quota[1])) if len(quota) == 2 else cores


def _memory() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")
    return min([total, *_cgroup("memory.max")])


def _cgroup(name: str) -> list[int]:
    """A container's limit. It is lower than what the machine itself reports."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # No such file, or "max" for no limit.
        return []
