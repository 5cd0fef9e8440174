"""What both sides of a comparison share: the shapes, the clocks, and how a job is called and answers."""

import json
import os
import sys
import time

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_KEYS = "layers", "width", "heads", "kv_heads", "mlp_width", "vocab_size", "context"
SHAPES = {
    name: dict(zip(_KEYS, values, strict=True))
    for name, values in {
        "tiny": (2, 32, 2, 2, 96, 320, 32),
        "0.8M": (4, 128, 4, 4, 352, 67, 64),
        "15M": (8, 384, 6, 6, 1024, 2048, 256),
        "124M": (12, 768, 12, 12, 2048, 50304, 1024),
        "135M": (30, 576, 9, 3, 1536, 49152, 2048),  # That of SmolLM2.
    }.items()
}
ADAMW = {"lr": 1e-3, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95, "clip": 1.0}
PROMPT = list(range(1, 9))
RESULT = "result: "


def weights(name):
    """The entries of a shape's matrices. The embeddings are tied, and count once, as the output layer."""
    layers, width, heads, kv_heads, mlp_width, vocab_size, _ = SHAPES[name].values()
    return width * (layers * (2 * width + 2 * width * kv_heads // heads + 3 * mlp_width) + vocab_size)


def training_flops(name):
    """For one token, forward and backward. As is usual for MFU, attention counts in full, masked or not."""
    shape = SHAPES[name]
    return 6 * weights(name) + 12 * shape["layers"] * shape["width"] * shape["context"]


class StepClock:
    """Tokens a second from the end of step `warmup` to the end of step `last`."""

    def __init__(self, warmup, last):
        self.steps, self.marks = (warmup, last), []

    def tick(self, step, tokens):
        if step in self.steps:
            import torch

            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self.marks.append((time.perf_counter(), tokens))

    def speed(self):
        (start, before), (end, after) = self.marks
        return (after - before) / (end - start)


def decoding_speed(write, tokens, repeats):
    """Tokens a second of `write(count)`, the prompt's time included, after a warm-up."""
    write(4)
    start = time.perf_counter()
    for _ in range(repeats):
        write(tokens)
    return repeats * tokens / (time.perf_counter() - start)


def command(module, function, **arguments):
    """The arguments to Python that call a function of a module which ends in `serve`."""
    return "-m", module, function, json.dumps(arguments, default=str)


def serve(*functions):
    name, arguments = sys.argv[1:]
    result = next(each for each in functions if each.__name__ == name)(**json.loads(arguments))
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{RESULT}{json.dumps(result)}")


def answer(lines):
    """What `serve` printed."""
    return next(json.loads(line.removeprefix(RESULT)) for line in lines if line.startswith(RESULT))
