"""What this machine offers: its kind of device, how many workers start, and whether a run fits its memory."""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from tokenloom.config.resolved import resolve_batching
from tokenloom.config.train import TrainConfig
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require
from tokenloom.core.resources import count_cores, cpu_has_fast_bfloat16, total_memory
from tokenloom.trainer.setup.memory import Device, estimate_memory

log = logging.getLogger(__name__)

USABLE_MEMORY = 0.85
"""The share of a device's memory that automatic choices plan with. The rest is for errors of the estimate."""
_GPU_DRIVERS = ("nvidiactl", "dxg", "kfd")  # NVIDIA, WSL and ROCm.


@dataclass(frozen=True)
class Demand:
    """What a run needs of one kind of memory, in bytes."""

    need: float
    memory: float
    place: str

    @property
    def share(self) -> float:
        return self.need / self.memory

    def __str__(self) -> str:
        return f"about {self.need / 1e9:,.1f} GB of the {self.memory / 1e9:,.1f} GB of {self.place}"


def find_device(name: str | None) -> Device:
    """Any device other than a CUDA GPU is taken to use the machine's memory, as Apple's do."""
    if name not in (None, "cpu"):
        from tokenloom.models.build import pick_device

        pick_device(name)
    if not ((name or "cuda").startswith("cuda") and _count_accelerators(name)):
        return Device(is_gpu=False, memory=total_memory(), has_bfloat16=cpu_has_fast_bfloat16())
    import torch

    memory = torch.cuda.get_device_properties(name).total_memory
    return Device(is_gpu=True, memory=memory, has_bfloat16=torch.cuda.is_bf16_supported(including_emulation=False))


def check_workers(config: TrainConfig) -> None:
    devices = _count_accelerators(config.device)
    require(
        not devices or config.workers is None or config.workers <= devices,
        f"--workers {config.workers} needs a device for each, and there are {devices}. Or use --device cpu.",
    )


def warn_of_slow_precision(config: TrainConfig) -> None:
    if config.train.precision == "bfloat16" and not find_device(config.device).has_bfloat16:
        log.warning(
            "train.precision is bfloat16, for which this device is not known to have fast matmuls. "
            "A new run with --train.precision auto may be more than twice as fast."
        )


def choose_workers(config: TrainConfig) -> int:
    """As many as asked for, or as the cores or GPUs, the memory and the micro-batches allow."""
    assert config.threads
    if config.workers:
        return config.workers
    micro_batches = resolve_batching(config).max_micro_batches
    if not (room := _count_accelerators(config.device)):
        counts = range(min(micro_batches, count_cores() // config.threads), 1, -1)
        room = next((count for count in counts if _demand(config, count, count).share <= USABLE_MEMORY), 1)
    # Take the fewest workers that need as few accumulation steps: 3 finish 4 micro-batches no sooner than 2.
    return ceil_div(micro_batches, ceil_div(micro_batches, room))


def is_under_torchrun() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ


def memory_demand(config: TrainConfig, workers: int | None = None) -> Demand:
    """The demand on the memory that is scarcest. By default it is for the workers that this launch will have."""
    if workers is None and is_under_torchrun():
        return _demand(config, int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    workers = workers or choose_workers(config)
    return _demand(config, workers, workers)


def _demand(config: TrainConfig, workers: int, local_workers: int) -> Demand:
    device = find_device(config.device)
    first, other = (estimate_memory(config, device, workers, rank) for rank in (0, 1))
    demands = [Demand(first.host + (local_workers - 1) * other.host, total_memory(), "this machine")]
    if device.is_gpu:
        demands.append(Demand(first.peak, device.memory, "each GPU"))
    return max(demands, key=lambda demand: demand.share)


def _count_accelerators(device: str | None) -> int:
    """The number of devices that the setting allows. Where there is no GPU driver, PyTorch is not imported."""
    if device not in (None, "cuda"):
        return int(device != "cpu")
    driver = sys.platform == "win32" or any(Path("/dev", name).exists() for name in _GPU_DRIVERS)
    if not driver:
        return 0
    import torch

    return torch.cuda.device_count()
