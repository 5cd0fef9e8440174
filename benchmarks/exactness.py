"""What exact sums cost, against `train.exact = false`: python benchmarks/exactness.py

Two runs of the default 1M model, on 3,072 tokens a step, take their steps in turn within the same
processes. That cancels the drift of a noisy machine, which is larger than the cost itself.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from threading import Event

from measure import public_data, python

from tokenloom import TrainConfig, train
from tokenloom.checkpoint.locate import locate
from tokenloom.distributed.collectives import Collectives
from tokenloom.storage.run_folder import RunFolder
from tokenloom.tasks.base import Overrides
from tokenloom.trainer.loop import train_step
from tokenloom.trainer.setup.prepare import PreparedRun
from tokenloom.trainer.state import WorkerState

PAIRS = 40
SETTINGS = {"tokenizer.kind": "char", "model.context": 64, "train.batch_size": 48, "train.steps": 1000, "stop_at": 2}


def warmed_up(config):
    """The state of this worker after the first steps of a run."""
    context = train(config)
    run = PreparedRun(
        context.config, RunFolder(Path(config.out)), locate(config.out).checkpoint, context.tokenizer, None
    )
    return WorkerState(run, Overrides(), Collectives(context.rank, context.world_size), context.device, Event())


def seconds(state):
    batches, start = state.context.batches[state.context.step], time.perf_counter()
    train_step(state, batches)
    return time.perf_counter() - start


def compare(out):
    import torch

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    config = TrainConfig().override(SETTINGS | {"data.path": public_data("text/shakespeare.txt"), "device": "cpu"})
    runs = [warmed_up(config.override({"out": f"{out}/{exact}", "train.exact": exact})) for exact in (True, False)]
    pairs = [list(map(seconds, runs)) for _ in range(PAIRS)]
    context = runs[0].context
    if context.rank == 0:
        low, median, high = statistics.quantiles([1 - plain / exact for exact, plain in pairs])
        speed = 3072 / statistics.median(exact for exact, _ in pairs)
        print(f"{context.world_size} worker(s): {speed:,.0f} tokens/s; cost {median:.1%} ({low:.1%} to {high:.1%})")


if "RANK" in os.environ:
    compare(sys.argv[1])
else:
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"
            print(python(*torchrun, workers, __file__, scratch).output, end="")
