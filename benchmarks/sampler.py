"""Padding, and the time to a first batch: python benchmarks/sampler.py"""

import numpy as np
from measure import python

from tokenloom import BucketBatchSampler

FIRST_BATCH = """
import time
import numpy as np
from tokenloom import BucketBatchSampler
lengths = np.random.default_rng(0).integers(1, {longest} + 1, 10_000_000)
start = time.perf_counter()
sampler = BucketBatchSampler(lengths, batch_size=64, rank=3, world_size=8)
sampler.set_epoch(1000, batch=len(sampler) - 1)
next(iter(sampler))
print(time.perf_counter() - start)
"""

lengths = np.random.default_rng(0).integers(1, 513, 10_000)
padded = sum(len(batch) * lengths[batch].max() for batch in BucketBatchSampler(lengths, batch_size=64))
print(f"10,000 examples: {1 - lengths.sum() / padded:.1%} padding")
for longest in (512, 131_072):
    done = python("-c", FIRST_BATCH.format(longest=longest))
    print(f"10 million examples of up to {longest:,} tokens: {done.json():.1f} s, {done.peak_mb:.0f} MB of memory")
