"""Training on one GPU, against the Hugging Face Trainer: python benchmarks/gpu.py [--smoke]

124M parameters, a context of 1,024, bfloat16 and AdamW, on made-up text. Each row is a fresh process, and
compiling falls in the warm-up steps, which are left out. A run that would pass the time limit is cut off.
"""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import SHAPES, answer, command, training_flops
from measure import environment

SECONDS = 465  # For all runs together.
# Dense bfloat16 TFLOP/s. The first name that is part of the device's counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
FULL = {"shape": "124M", "batch": 128, "warmup": 4, "steps": 15}
SMOKE = {"shape": "tiny", "batch": 8, "warmup": 2, "steps": 3}
MICRO_BATCHES = 4


def runs(batch, smoke):
    """(label, module, changes to its settings), the most telling first."""
    us = {"device": "cpu" if smoke else "cuda", "workers": 1, "train.micro_batch_size": batch // MICRO_BATCHES}
    us |= {"train.precision": "bfloat16"}
    them = {"use_cpu": smoke, "bf16": True, "gradient_accumulation_steps": MICRO_BATCHES}
    compiled = us | {"train.compile": not smoke}
    return [
        ("tokenloom, exact, compiled", "ours", compiled),
        ("Trainer", "peers.hugging_face", them),
        ("tokenloom, not exact, compiled", "ours", compiled | {"train.exact": False}),
        ("Trainer, compiled", "peers.hugging_face", them | {"torch_compile": not smoke}),
        ("tokenloom, exact", "ours", us | {"train.compile": False}),
        ("tokenloom, exact, compiled, recomputing", "ours", compiled | {"train.recompute": True}),
    ]


def measure(arguments, seconds):
    """Tokens a second, or why there is no figure."""
    if seconds <= 0:
        return "out of time"
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    # Into a file: the compiler's helper processes would hold a pipe open after a run is cut off.
    with tempfile.TemporaryFile("w+") as log:
        try:
            done = subprocess.run(
                [sys.executable, *arguments], stdout=log, stderr=log, env=environment(one_gpu), timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return "out of time"
        log.seek(0)
        if done.returncode:
            print(log.read(), file=sys.stderr)
            return "failed"
        return answer(log)


def main():
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="check the script: a tiny shape on the CPU, uncompiled")
    parser.add_argument("--peak", type=float, help="the GPU's dense bfloat16 TFLOP/s (default: by its name)")
    options = parser.parse_args()

    import torch

    if not (options.smoke or torch.cuda.is_available()):
        parser.error("there is no GPU; --smoke checks the script on the CPU")
    work, device = (SMOKE, "CPU") if options.smoke else (FULL, torch.cuda.get_device_name())
    peak = options.peak or next((value for name, value in PEAKS.items() if name in device), None)
    step_tokens = work["batch"] * SHAPES[work["shape"]]["context"]
    print(f"{device}, PyTorch {torch.__version__}: the {work['shape']} shape, {step_tokens:,} tokens a step\n")
    print("| Run | Tokens/s | Model-FLOPs utilisation | Whole process |\n|---|---|---|---|", flush=True)
    complete = True
    with tempfile.TemporaryDirectory() as scratch:
        text, length = Path(scratch, "text.txt"), 2 * step_tokens * (work["warmup"] + work["steps"])
        text.write_text("".join(random.Random(0).choices(string.ascii_lowercase + " \n", k=length)))
        for label, module, changes in runs(work["batch"], options.smoke):
            start = time.monotonic()
            speed = measure(command(module, "training", text=text, **work, changes=changes), deadline - start)
            if isinstance(speed, str):
                complete, cells = False, f"{speed} | "
            else:
                share = f"{speed * training_flops(work['shape']) / (peak * 1e12):.1%}" if peak else "needs --peak"
                cells = f"{speed:,.0f} | {share}"
            print(f"| {label} | {cells} | {time.monotonic() - start:.0f} s |", flush=True)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
