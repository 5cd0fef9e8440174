"""What this machine offers. It decides how many workers start, and never what they compute."""

import sys
from pathlib import Path

from tokenloom.config.resolved import resolve_batching
from tokenloom.config.train import TrainConfig
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require
from tokenloom.core.resources import count_cores, total_memory
from tokenloom.models.family import activation_bytes, count_parameters
from tokenloom.robot.vision.config import SMALL_ENCODER

_GPU_DRIVERS = ("nvidiactl", "dxg", "kfd")  # NVIDIA, WSL and ROCm.
_PROCESS_BYTES = 400e6
_BYTES_PER_PARAMETER = 24  # Weight, gradient, integer sum, and a share of the optimizer's state.
_BYTES_PER_FROZEN_PARAMETER = 6
_IMAGE_ENCODER_BYTES = 2.5e9  # About what ResNet-50 takes, with the activations of a default micro-batch.


def check_machine(config: TrainConfig) -> None:
    """Refuse resolved settings that this machine cannot run."""
    if config.device not in (None, "cpu"):
        from tokenloom.models.build import pick_device

        pick_device(config.device)
    if devices := _count_accelerators(config.device):
        require(
            config.workers is None or config.workers <= devices,
            f"--workers {config.workers} needs a device for each, and there are {devices}. Or use --device cpu.",
        )
    else:
        need, memory = worker_bytes(config), total_memory()
        require(
            need <= memory,
            f"Training this model takes about {need / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f} GB. "
            "Choose a smaller --model.size, --model.width or --train.micro-batch-size.",
        )


def choose_workers(config: TrainConfig) -> int:
    """As many as asked for, or as the cores or GPUs, the memory and the micro-batches allow."""
    assert config.threads
    micro_batches = resolve_batching(config).max_micro_batches
    room = _count_accelerators(config.device) or min(
        count_cores() // config.threads, 0.8 * total_memory() / worker_bytes(config)
    )
    # Take the fewest workers that need as few accumulation steps: 3 finish 4 micro-batches no sooner than 2.
    accumulation_steps = ceil_div(micro_batches, max(1, int(room)))
    return config.workers or ceil_div(micro_batches, accumulation_steps)


def _count_accelerators(device: str | None) -> int:
    """The number of devices that the setting allows. Where there is no GPU driver, PyTorch is not imported."""
    if device not in (None, "cuda"):
        return int(device != "cpu")
    driver = sys.platform == "win32" or any(Path("/dev", name).exists() for name in _GPU_DRIVERS)
    if not driver:
        return 0
    import torch

    return torch.cuda.device_count()


def worker_bytes(config: TrainConfig) -> float:
    """An estimate of one worker's peak memory. The size of a user's own network is not known."""
    model, batching = config.model, resolve_batching(config)
    if model.kind is None:
        return _PROCESS_BYTES
    examples = (
        batching.micro_batch_size if batching.batch_tokens else min(batching.micro_batch_size, batching.batch_size)
    )
    per_parameter = _BYTES_PER_FROZEN_PARAMETER if config.lora.rank else _BYTES_PER_PARAMETER
    activations = examples * activation_bytes(model, config.train.recompute)
    encoder = 0 if config.vision.encoder in (None, SMALL_ENCODER) else _IMAGE_ENCODER_BYTES
    return _PROCESS_BYTES + per_parameter * count_parameters(model) + activations + encoder
