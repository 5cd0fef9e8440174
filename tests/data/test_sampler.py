import json
import subprocess
import sys
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tokenloom import BucketBatchSampler, InputError, Repeat, expand_records
from tokenloom.data.order.plan import Mixture, Plan

LENGTHS = np.random.default_rng(0).integers(1, 513, 10_000)


def real(indices):
    return [index for index in indices if not isinstance(index, Repeat)]


def epoch_of(lengths, world_size=1, epoch=0, **options):
    """Each step's indices, over all ranks."""
    samplers = [BucketBatchSampler(lengths, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    steps = list(zip(*samplers, strict=True))
    assert len(steps) == len(samplers[0]) and all(map(all, steps))
    return [[index for share in step for index in share] for step in steps]


@pytest.mark.parametrize("world_size", [1, 2, 4, 8])
def test_every_example_is_kept_with_little_padding(world_size):
    batches = list(map(real, epoch_of(LENGTHS, world_size, batch_size=64)))
    assert sorted(chain(*batches)) == list(range(10_000)) and len(batches) == 157
    assert batches == epoch_of(LENGTHS, batch_size=64)
    assert sum(len(batch) * LENGTHS[batch].max() for batch in batches) < 1.05 * LENGTHS.sum()


@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=120),
    size=st.sampled_from(
        [{"batch_size": 1}, {"batch_size": 7}, {"max_tokens": 90}, {"batch_size": 4, "max_tokens": 60}]
    ),
    buckets=st.sampled_from(["auto", "exact", [5, 20], None]),
    remainder=st.sampled_from(["keep", "pad", "drop"]),
    world_size=st.integers(1, 5),
    epoch=st.integers(0, 10**9),
    shuffle=st.booleans(),
)
def test_any_plan_keeps_its_promises(lengths, size, buckets, remainder, world_size, epoch, shuffle):
    options = size | {"buckets": buckets, "remainder": remainder, "shuffle": shuffle}
    try:
        sampler = BucketBatchSampler(lengths, world_size=world_size, **options)
    except InputError as error:
        assert remainder == "drop" and "leaves no batch" in str(error)
        return
    batches = epoch_of(lengths, world_size, epoch, **options)
    seen = list(chain(*batches))
    assert len(set(real(seen))) == len(real(seen)) == len(lengths) - sampler.dropped
    assert len(seen) - len(real(seen)) == sampler.repeats and (remainder == "drop" or not sampler.dropped)
    for shared, batch in zip(batches, epoch_of(lengths, 1, epoch, **options), strict=True):
        own = [lengths[index] for index in batch]
        assert real(shared) == real(batch) != []
        assert len(own) <= size.get("batch_size", 999) and len(own) * max(own) <= size.get("max_tokens", 999)
        assert buckets != "exact" or len(set(own)) == 1
        assert buckets != [5, 20] or len({(length > 5, length > 20) for length in own}) == 1
        assert remainder == "keep" or "max_tokens" in size or len(own) == size["batch_size"]


def test_batches_change_in_members_and_order_with_the_seed_and_the_epoch():
    first, second, other = (epoch_of(LENGTHS, batch_size=64, seed=s, epoch=e) for s, e in [(0, 0), (0, 1), (1, 0)])
    assert second != other
    for batches in (second, other):
        assert not set(map(frozenset, first)) & set(map(frozenset, batches))
    assert abs(np.corrcoef([LENGTHS[batch].mean() for batch in first], range(157))[0, 1]) < 0.25


def test_unshuffled_order():
    assert epoch_of([5, 1, 4, 2, 3], batch_size=2, shuffle=False, epoch=3) == [[1, 3], [4, 2], [0]]
    assert epoch_of([5, 1, 4, 2, 3], batch_size=2, shuffle=False, buckets=None) == [[0, 1], [2, 3], [4]]


def test_dropping_never_drops_the_same_examples_for_good():
    seen = {
        i for e in range(8) for batch in epoch_of(range(1, 260), 1, e, batch_size=16, remainder="drop") for i in batch
    }
    assert len(seen) == 259


class Weighted:
    def __getitem__(self, index):
        return int(index), 0.0 if isinstance(index, Repeat) else 1.0


@pytest.mark.parametrize("loaders", [0, 1])
def test_65_examples_on_8_ranks_through_a_data_loader(loaders):
    weights = np.zeros(65)
    for rank in range(8):
        sampler = BucketBatchSampler([3] * 65, batch_size=64, rank=rank, world_size=8)
        batches = list(DataLoader(Weighted(), batch_sampler=sampler, num_workers=loaders))
        assert sorted(len(indices) for indices, _ in batches) == [1, 8]
        for indices, weight in batches:
            np.add.at(weights, indices.numpy(), weight.numpy())
    assert weights.tolist() == [1] * 65 and sampler.repeats == 7


@pytest.mark.parametrize("stop", range(1, 12))
def test_a_state_resumes_after_any_batch(stop):
    def batches(sampler):
        for epoch in range(sampler.epoch, 3):
            sampler.set_epoch(epoch)
            yield from sampler

    first, second, whole = (BucketBatchSampler(LENGTHS[:10], batch_size=3) for _ in range(3))
    taken = [batch for _, batch in zip(range(stop), batches(first), strict=False)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == first.state_dict()
    assert taken + list(batches(second)) == list(batches(whole))


def test_a_state_allows_for_prefetching_and_for_another_world_size():
    sampler = BucketBatchSampler(LENGTHS[:100], batch_size=8, rank=1, world_size=2)
    sampler.set_epoch(4, batch=2)
    next(iter(DataLoader(range(100), batch_sampler=sampler, num_workers=1, prefetch_factor=4)))
    alone = BucketBatchSampler(LENGTHS[:100], batch_size=8)
    alone.load_state_dict(sampler.state_dict(consumed=1))
    whole = epoch_of(LENGTHS[:100], epoch=4, batch_size=8)
    assert [list(alone), list(alone)] == [whole[3:], whole]
    for lengths, seed in [(LENGTHS[1:101], 0), (LENGTHS[:100], 1)]:
        with pytest.raises(InputError, match="other lengths, batch settings or seed"):
            BucketBatchSampler(lengths, batch_size=8, seed=seed).load_state_dict(sampler.state_dict())


def test_records_expand_into_samples_with_one_key_a_batch():
    records, keys = expand_records([[1, 2, 3], [], [1], range(1, 3)])
    batches = [sorted(zip(records[b], keys[b], strict=True)) for b in epoch_of(keys, batch_size=4, buckets="exact")]
    assert sorted(batches) == [[(0, 1), (2, 1), (3, 1)], [(0, 2), (3, 2)], [(0, 3)]]


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_mixture_keeps_its_weights_while_each_source_cycles(batch_size):
    mixture = Mixture([Plan(count, 1, seed=count) for count in (7, 1000, 30)], [(0, [0.6, 0.1, 0.3])], batch_size)
    draws = np.concatenate([mixture.batch(step) for step in range(700 // (batch_size or 1))])
    small, large, middle = draws[draws < 7], draws[(draws >= 7) & (draws < 1007)], draws[draws >= 1007]
    assert (len(small), len(set(large)), len(middle)) == (420, 70, 210)
    assert (np.sort(small.reshape(-1, 7)) == np.arange(7)).all() and len(set(map(tuple, small.reshape(-1, 7)))) > 50
    assert len(mixture.batch(10**15)) == (batch_size or 1)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1], {"batch_size": 1, "rank": 2, "world_size": 2}, "rank must be below"),
        ([1], {"batch_size": 1, "rank": -1}, "rank"),
        ([1], {"batch_size": 1, "world_size": 0}, "world_size"),
        ([1], {"batch_size": 0}, "batch_size"),
        ([1], {"batch_size": 2.0}, "must be an integer"),
        ([1], {"batch_size": True}, "must be an integer"),
        ([1], {}, "Give batch_size or max_tokens"),
        ([1, 99], {"max_tokens": 64}, "Example 1 has 99 tokens"),
        ([], {"batch_size": 1}, "no examples"),
        ([1.5], {"batch_size": 1}, "one integer for each"),
        ([1, -1], {"batch_size": 1}, "Example 1 has the negative"),
        ([1], {"batch_size": 2, "remainder": "drop"}, "leaves no batch"),
        ([1], {"batch_size": 2, "remainder": "wrap"}, "keep, drop or pad"),
        ([1], {"batch_size": 2, "buckets": [8, 4]}, "must increase"),
        ([1], {"batch_size": 2, "buckets": "many"}, "buckets must be"),
    ],
)
def test_bad_arguments(lengths, options, message):
    with pytest.raises(InputError, match=message):
        BucketBatchSampler(lengths, **options)


def test_the_sampler_needs_no_pytorch():
    code = "import sys, tokenloom; list(tokenloom.BucketBatchSampler([1], 1)); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
