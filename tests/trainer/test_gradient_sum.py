"""Gradient accumulation and reduction, with the paths of a GPU imitated on the CPU."""

import math
from collections import Counter

import pytest
import torch
from helpers import metrics, outcome, random_model, tiny
from torch import nn
from torch.overrides import TorchFunctionMode

from tokenloom import train
from tokenloom.distributed import exact_sum
from tokenloom.distributed.collectives import Collectives
from tokenloom.distributed.exact_sum import GradientSum
from tokenloom.distributed.zero1 import Shards


class Kernels(TorchFunctionMode):
    """Counts the operations that write a tensor, and notes the most entries that one of them wrote."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and function.__name__ not in ("__get__", "to_dense", "flatten"):
            self.calls += 1
            self.largest = max(self.largest, result.numel())
        return result


def started(parameters):
    total = GradientSum(Shards([[p] for p in parameters], Collectives()), exact=True)
    for buffer in total._buffers:  # An earlier step has left its sums.
        buffer.fill_(1 << 40)
    total.begin(2)
    return total


@pytest.mark.parametrize("bucket", [(1, 1), (10, 4), (1000, 1000)])
def test_the_sum_is_that_of_each_tensor_in_fixed_point_whatever_the_buckets(monkeypatch, bucket):
    monkeypatch.setattr(exact_sum, "_BUCKET_ON_CPU", bucket)
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float32, torch.float32]
    shapes = [(5, 3), (2,), (3,), (2, 2), (), (4,)]
    *used, unused = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape, dtype in zip(shapes, dtypes, strict=True)]
    total, generator = started([*used, unused]), torch.Generator().manual_seed(0)
    grads = [[torch.randn(p.shape, generator=generator).to(p.dtype) for p in used] for _ in range(2)]
    for number, each in enumerate(grads):
        total.backward(number, sum((p * grad).sum() for p, grad in zip(used, each, strict=True)), 1, {})
    assert total.reduce().finite
    total.set_grads(1.0)
    for p, *pair in zip(used, *grads, strict=True):
        expected = sum((grad.double() * 2**30).long() for grad in pair).double() / 2**30
        assert torch.equal(p.grad, expected.to(p.dtype))
    assert not unused.grad.any()


@pytest.mark.parametrize("value", [math.nan, -math.inf, -(2.0**32)])
def test_one_bad_entry_in_any_piece_is_caught(monkeypatch, value):
    monkeypatch.setattr(exact_sum, "_BUCKET_ON_CPU", (4, 4))
    p = nn.Parameter(torch.ones(10))
    for index in range(10):
        total = started([p])
        for number in range(2):  # The two wrapped integers may add up to zero.
            p.grad = torch.ones(10).index_fill(0, torch.tensor(index), value)
            total.backward(number, torch.zeros(()), 1, {})
        assert not total.reduce().finite


def test_a_micro_batch_launches_kernels_by_the_bucket_and_copies_no_more_than_one(monkeypatch):
    monkeypatch.setattr(exact_sum, "_BUCKET_ON_CPU", (1000, 1000))
    parameters = [nn.Parameter(torch.ones(size)) for size in [10] * 300 + [2000]]
    total = started(parameters)
    for p in parameters:
        p.grad = torch.ones_like(p)
    with Kernels() as kernels:
        total.backward(0, torch.zeros(()), 1, {})
    assert kernels.calls < 45 and kernels.largest == 1000


def test_a_network_with_float16_inside_learns_and_skips_no_step(tmp_path, corpus):
    class Half(nn.Module):
        def __init__(self, vocab_size):
            super().__init__()
            self.table = nn.Embedding(vocab_size, vocab_size)

        def forward(self, ids, state=None):
            return self.table(ids).half().float(), None

    train(tiny(tmp_path / "run", corpus, {"optimizer.lr": 0.1}), model=Half)
    lines = metrics(tmp_path / "run")
    assert not any("skipped" in line for line in lines) and lines[-1]["loss"] < lines[0]["loss"] - 0.3


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_recurrent_layers_of_an_lstm_stay_out_of_cuda_autocast():
    model, casting = random_model("lstm"), []
    for module in (*model.layers, model.projection):
        module.register_forward_pre_hook(lambda *_: casting.append(torch.is_autocast_enabled("cuda")))
    torch.set_autocast_enabled("cuda", True)
    try:
        model(torch.zeros(1, 3, dtype=torch.int64))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert casting == [False, False, True]


def test_reduce_scatter_and_all_gather_in_buckets_give_the_bytes_of_one_worker(tmp_path, corpus, monkeypatch):
    def as_on_a_gpu(model, batch):
        """Each worker runs the objective before it first reduces."""
        from tokenloom.distributed import collectives
        from tokenloom.tasks.objectives import next_token

        collectives._UNBUCKETED_DEVICES, collectives._BUCKET_BYTES = set(), 10_000
        return next_token(model, batch)

    def counting(name, collective):
        return lambda *args, **options: calls.update([name]) or collective(*args, **options)

    calls = Counter()
    for name in ("reduce_scatter", "all_gather", "reduce"):
        monkeypatch.setattr(torch.distributed, name, counting(name, getattr(torch.distributed, name)))
    monkeypatch.setattr("tokenloom.distributed.collectives._UNBUCKETED_DEVICES", set())
    monkeypatch.setattr("tokenloom.distributed.collectives._BUCKET_BYTES", 10_000)
    monkeypatch.delattr("os.memfd_create", raising=False)  # If one rank has no shared memory, none uses it.
    for workers in (1, 3):
        train(tiny(tmp_path / str(workers), corpus, {"workers": workers}), objective=as_on_a_gpu)
    assert outcome(tmp_path / "3") == outcome(tmp_path / "1")
    steps = len(metrics(tmp_path / "3"))
    assert calls["reduce_scatter"] > calls["all_gather"] > steps and calls["reduce"] >= steps


@pytest.mark.parametrize("is_shared", [True, False])
def test_workers_of_one_machine_share_memory_and_others_send_the_same_bytes(
    tmp_path, corpus, finished_run, monkeypatch, is_shared
):
    calls, reduce = [], torch.distributed.reduce
    monkeypatch.setattr(
        torch.distributed, "reduce", lambda *args, **options: calls.append(1) or reduce(*args, **options)
    )
    if not is_shared:
        monkeypatch.setattr("tokenloom.distributed.shared_memory._process_namespace", lambda: ("another machine", 1))
    train(tiny(tmp_path, corpus, {"workers": 2}))
    assert outcome(tmp_path) == outcome(finished_run) and bool(calls) != is_shared
