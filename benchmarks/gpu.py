"""Training on one GPU with the default settings, against the Hugging Face Trainer: python benchmarks/gpu.py [--smoke]

124M parameters and a context of 1,024, on made-up text. Each run is a fresh process, and compiling falls in the
warm-up steps, which are left out. `make gpu-check` makes the same runs, with deadlines.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import random
import string
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jobs import SHAPES, answer, command, training_flops
from measure import timeline

# Dense bfloat16 TFLOP/s. The first name that is part of the device's counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# `batch` is the Trainer's. At 124M it is the one that tokenloom chooses.
WORK = {
    "cuda": {"shape": "124M", "batch": 64, "warmup": 4, "steps": 20},
    "cpu": {"shape": "tiny", "batch": 64, "warmup": 2, "steps": 3},
}
AIMED_MFU, AIMED_COST = 0.45, 0.10
TRAINER = ("transformers", "accelerate")
TRAINER_BYTES = 2e9  # For each example of a micro-batch, with room to spare. Most of it is logits.
DIFFERENCES = """\
Both sides train the same architecture on one device, with float32 weights, bfloat16 autocast on a GPU, and clipping.
tokenloom runs its defaults: Muon, its own batch sizes, deterministic kernels, exact sums, and a log line for each step.
The Trainer runs fused AdamW and the fastest kernels, logs nothing, and has micro-batches sized to the GPU's memory.
Compiled, tokenloom compiles each block and the Trainer the whole model. MFU leaves out the optimizer's work."""


@dataclass(frozen=True)
class Run:
    changes: dict
    needs: tuple = ()
    optional: bool = False
    """Whether it may be left out to save time."""


RUNS = {
    "default": Run({}),
    "inexact": Run({"train.exact": False}),
    "trainer": Run({}, TRAINER),
    "compiled": Run({"train.compile": True}, optional=True),
    "compiled-inexact": Run({"train.compile": True, "train.exact": False}, optional=True),
    "adamw": Run({"optimizer.kind": "adamw"}, optional=True),
    "trainer-compiled": Run({"torch_compile": True}, TRAINER, optional=True),
}


def describe_machine(device):
    """A line about the device and the libraries, and the device's peak if it is known. None if there is no GPU."""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return None
    name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if device == "cuda" else "CPU"
    extras = [f"{each} {importlib.metadata.version(each)}" for each in TRAINER if importlib.util.find_spec(each)]
    peak = next((value for part, value in PEAKS.items() if part in name), None)
    return {"summary": ", ".join([name, f"PyTorch {torch.__version__}", *extras]), "peak": peak}


def write_text(device, folder):
    work, path = WORK[device], Path(folder, "text.txt")
    length = 2 * work["batch"] * SHAPES[work["shape"]]["context"] * (work["warmup"] + work["steps"])
    path.write_text("".join(random.Random(0).choices(string.ascii_lowercase + " \n", k=length)))
    return path


def default_settings(device, folder):
    """The data, the shape and the device. Whatever else decides the speed is left to tokenloom."""
    settings = {f"model.{key}": value for key, value in SHAPES[WORK[device]["shape"]].items()}
    return settings | {
        "data.path": write_text(device, folder),
        "tokenizer.kind": "char",
        "device": device,
        "workers": 1,
    }


def measure(name, device, folder):
    """The tokens a second of a run, in this process, and a line that also gives its batch sizes."""
    run = RUNS[name]
    speed, batch, micro_batch = (_trainer if run.needs == TRAINER else _ours)(device, folder, run.changes)
    return {"speed": speed, "summary": f"{speed:,.0f} tokens/s, at {batch} examples a step and {micro_batch} a pass"}


def _ours(device, folder, changes):
    from ours import ENDLESS, timed_training

    work = WORK[device]
    speed, config = timed_training(default_settings(device, folder) | ENDLESS | changes, work["warmup"], work["steps"])
    return speed, config.train.batch_size, config.train.micro_batch_size


def _trainer(device, folder, changes):
    # With more GPUs in sight, the Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import torch
    from peers.hugging_face import training

    work, on_gpu = WORK[device], device == "cuda"
    micro_batch = work["batch"]
    while on_gpu and micro_batch > 1 and micro_batch * TRAINER_BYTES > torch.cuda.mem_get_info()[0]:
        micro_batch //= 2
    settings = {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_accumulation_steps": work["batch"] // micro_batch}
    return training(write_text(device, folder), **work, changes=settings | changes), work["batch"], micro_batch


def report(speeds, device, peak):
    """A table of the runs that have a speed, beside the aims."""
    shape = WORK[device]["shape"]
    lines = [f"| Run, at the {shape} shape | Tokens/s | MFU | Against the Trainer |", "|---|---|---|---|"]
    for name, speed in speeds.items():
        mfu = f"{speed * training_flops(shape) / (peak * 1e12):.1%}" if peak else "unknown peak"
        ratio = f"{speed / speeds['trainer']:.2f}x" if "trainer" in speeds else ""
        lines.append(f"| {name} | {speed:,.0f} | {mfu} | {ratio} |")
    lines += ["", f"The aim is {AIMED_MFU:.0%} MFU on an H100, with exactness costing under {AIMED_COST:.0%}."]
    for exact, inexact in (("default", "inexact"), ("compiled", "compiled-inexact")):
        if exact in speeds and inexact in speeds:
            lines.append(f"Exactness costs the {exact} run {1 - speeds[exact] / speeds[inexact]:.1%} of its speed.")
    if device == "cpu":
        lines.append("These figures from the CPU only show that the script works.")
    return "\n".join([*lines, DIFFERENCES])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="check the script: a tiny shape on the CPU, uncompiled")
    parser.add_argument("--peak", type=float, help="the GPU's dense bfloat16 TFLOP/s (default: by its name)")
    options = parser.parse_args()
    device = "cpu" if options.smoke else "cuda"
    if not (machine := describe_machine(device)):
        parser.error("there is no GPU; --smoke checks the script on the CPU")
    print(machine["summary"], flush=True)
    speeds = {}
    for name, run in RUNS.items():
        if options.smoke and run.optional:
            continue
        with tempfile.TemporaryDirectory() as folder:
            _, _, *call = command("gpu", "measure", name=name, device=device, folder=folder)
            result = answer(line for _, line in timeline("-c", "import gpu, jobs; jobs.serve(gpu.measure)", *call))
        speeds[name] = result["speed"]
        print(f"{name}: {result['summary']}", flush=True)
    print(f"\n{report(speeds, device, options.peak or machine['peak'])}")


if __name__ == "__main__":
    main()
