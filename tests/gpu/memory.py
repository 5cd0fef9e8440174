"""The peak memory of a run, with a validation and a checkpoint, against what `--dry-run` says."""

import re
import resource
import subprocess
import sys
from pathlib import Path

import gpu as benchmark
import torch

from tokenloom import TrainConfig, train
from tokenloom.core.toml import to_toml

TOLERANCE = 0.15
# In GB. The estimate is printed to 0.1 GB. On the CPU the peak includes PyTorch's libraries, whose builds differ.
SLACK = {"cuda": 0.05, "cpu": 0.25}
# The CPU's model is the smallest whose memory stands out from that of those libraries.
ON_CPU = {"model.layers": 1, "model.width": 512, "model.vocab_size": 50_000, "train.batch_size": 1}


def estimate(device, folder):
    settings = benchmark.default_settings(device, folder) | (ON_CPU if device == "cpu" else {})
    settings |= {"out": Path(folder, "run"), "train.steps": 3, "validation.tokens": 64 if device == "cpu" else None}
    config = TrainConfig().override(settings)
    Path(folder, "run.toml").write_text(to_toml(config))
    # In another process, since a dry run takes steps, whose memory must not count here.
    command = [sys.executable, "-m", "tokenloom", "train", Path(folder, "run.toml"), "--dry-run"]
    output = subprocess.check_output([*command, "--device", device, "--workers", "1"], text=True)
    found = re.search(r"Memory: +about ([\d.]+) GB", output)
    assert found, f"The dry run gives no estimate:\n{output}"
    expected = float(found[1])

    train(config)
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        outside = total - free - torch.cuda.memory_reserved()  # The CUDA context, and any other program's memory.
        peak, tensors = (torch.cuda.max_memory_reserved() + outside) / 1e9, torch.cuda.max_memory_allocated() / 1e9
        summary = f"a peak of {peak:.2f} GB ({tensors:.2f} in tensors, {outside / 1e9:.2f} outside PyTorch's allocator)"
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
        summary = f"a peak of {peak:.2f} GB"
    summary += f" against an estimate of {expected} GB"
    assert abs(peak - expected) <= TOLERANCE * expected + SLACK[device], f"The estimate is off: {summary}."
    return summary
