"""The peak resident memory of training on a CPU, beside the estimate of `--dry-run`. It needs Linux.

    python benchmarks/memory.py [CASE ...] [--bases FOLDER]

Each case takes a step, validates, samples and saves, and then resumes in a new process for another step. The bases
are Llamas with random bfloat16 weights, which take 19 GB of disk in all. `--bases` keeps them for the next time.
GPT-2 comes from the Hub.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from measure import public_data
from safetensors.torch import save_file

from tokenloom import TrainConfig
from tokenloom.models.gpt.hugging_face import export_name, read_config
from tokenloom.models.gpt.network import GPT
from tokenloom.text.fit import fit_bpe
from tokenloom.trainer.setup.machine import memory_demand

LLAMA = {"model_type": "llama", "num_attention_heads": 32, "max_position_embeddings": 131072, "eos_token_id": 0}
LLAMA_1B = LLAMA | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
LLAMA_1B |= {"num_key_value_heads": 8, "tie_word_embeddings": True}
LLAMA_7B = LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
LLAMA_7B |= {"max_position_embeddings": 4096}
BASES = {"llama-1b": (LLAMA_1B, 5e9), "llama-1b-shards": (LLAMA_1B, 1e9), "llama-7b": (LLAMA_7B, 1e9)}

LORA = "--model.context 256 --train.batch-size 2"
FULL = "--tokenizer.kind byte --model.vocab-size 32768"
CASES = {
    "5m": "--model.size 5m",
    "50m-2-workers": f"{FULL} --model.size 50m --train.batch-size 2 --workers 2",
    "125m": f"{FULL} --model.size 125m --train.batch-size 2 --train.micro-batch-size 2",
    "350m": f"{FULL} --model.size 350m --train.batch-size 1",
    "gpt2": "--init openai-community/gpt2 --model.context 512 --train.batch-size 1",
    "gpt2-lora": "--init openai-community/gpt2 --model.context 512 --train.batch-size 1 --lora.rank 8",
    "1b-lora-8": f"--init llama-1b --lora.rank 8 {LORA}",
    "1b-lora-16": f"--init llama-1b-shards --lora.rank 16 {LORA}",
    "7b-lora-8": "--init llama-7b --lora.rank 8 --model.context 256 --train.batch-size 1 --train.recompute true",
}


def write_base(folder, config, shard_bytes):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    fit_bpe([public_data("text/shakespeare.txt").read_text()], 8192).backend.save(str(folder / "tokenizer.json"))
    with torch.device("meta"):
        shapes = {export_name(name): p.shape for name, p in GPT(read_config(config)).named_parameters()}
    places, size = {}, 0
    for name, shape in shapes.items():
        size += 2 * shape.numel()
        places[name] = f"model-{int(size // shard_bytes)}.safetensors"
    if size < shard_bytes:
        places = dict.fromkeys(places, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in set(places.values()):
        save_file({name: random_weight(shapes[name]) for name in places if places[name] == file}, folder / file)


def random_weight(shape):
    """A matrix repeats a few random rows, since drawing billions of numbers would take minutes."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    return (0.02 * torch.randn(1021, shape[1])).bfloat16()[torch.randint(1021, shape[:1])]


def peak_bytes(arguments, folder):
    """The sum of the peaks of a command's processes."""
    process = psutil.Popen([sys.executable, "-m", "tokenloom", *map(str, arguments)], cwd=folder)
    peaks = {}
    while process.poll() is None:
        try:
            for each in [process, *process.children()]:
                if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{each.pid}/status").read_text()):
                    peaks[each.pid] = 1024 * int(found[1])
        except (OSError, psutil.NoSuchProcess):  # It has just ended.
            pass
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return sum(peaks.values())


def measure(name, bases, scratch):
    flags, out = CASES[name].split(), scratch / name
    for base in BASES.keys() & flags:
        if not (bases / base).exists():
            write_base(bases / base, *BASES[base])
    workers = int(flags[flags.index("--workers") + 1]) if "--workers" in flags else 1
    command = ["train", "--out", out, "--data.path", public_data("text/shakespeare.txt"), "--device", "cpu", *flags]
    command += ["--workers", workers, "--train.steps", 2, "--validation.tokens", 256, "--samples.tokens", 2]
    first, resumed = peak_bytes([*command, "--stop-at", 1], bases), peak_bytes(command, bases)
    config = TrainConfig.from_toml(out / "config.toml").override({"device": "cpu"})
    estimate, loop = memory_demand(config, workers).need, config.train
    shutil.rmtree(out)
    print(
        f"{name}: {first / 1e9:.2f} GB; {resumed / 1e9:.2f} GB after a resume. The estimate is {estimate / 1e9:.2f} "
        f"GB ({estimate / max(first, resumed) - 1:+.0%}), with micro-batches of {loop.micro_batch_size}"
        f"{' and activation checkpointing' if loop.recompute else ''}.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--bases", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or CASES:
            measure(name, (options.bases or Path(scratch)).absolute(), Path(scratch))


if __name__ == "__main__":
    main()
