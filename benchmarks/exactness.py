"""What exact sums cost, against `train.exact = false`: python benchmarks/exactness.py

Two runs of the default 1M model, on 3,072 tokens a step, take their steps in turn within the same
processes. That cancels the drift of a noisy machine, which is larger than the cost itself.
"""

import os
import statistics
import sys
import tempfile
import time

from measure import public_data, python

from tokenloom import TrainConfig, train
from tokenloom.trainer.loop import take_step

PAIRS = 40
SETTINGS = {"tokenizer.kind": "char", "model.context": 64, "train.batch_size": 48, "train.steps": 1000, "stop_at": 2}


def seconds(context):
    share, start = context.batches[context.step], time.perf_counter()
    take_step(context, share)
    return time.perf_counter() - start


def compare(out):
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    config = TrainConfig().override(SETTINGS | {"data.path": public_data("text/shakespeare.txt"), "device": "cpu"})
    runs = [train(config.override({"out": f"{out}/{exact}", "train.exact": exact})) for exact in (True, False)]
    pairs = [list(map(seconds, runs)) for _ in range(PAIRS)]
    if runs[0].rank == 0:
        low, median, high = statistics.quantiles([1 - plain / exact for exact, plain in pairs])
        speed = 3072 / statistics.median(exact for exact, _ in pairs)
        print(f"{runs[0].world_size} worker(s): {speed:,.0f} tokens/s; cost {median:.1%} ({low:.1%} to {high:.1%})")


if "RANK" in os.environ:
    compare(sys.argv[1])
else:
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"
            print(python(*torchrun, workers, __file__, scratch).output, end="")
