"""The most that this machine does on all its cores: each figure is the best of several ways and tries."""

import timeit
from functools import partial

import torch
from jobs import serve


def fastest(action, tries):
    return min(timeit.repeat(action, number=1, repeat=tries))


def limits():
    """The speed of float32 matrix products, and of reading memory."""
    products = {"torch.mm": torch.mm}
    if torch.backends.mkldnn.is_available():
        products["oneDNN"] = lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    flops = {
        f"GFLOP/s by {name}": max(
            2e-9 * n**3 / fastest(partial(product, *torch.randn(2, n, n)), 4) for n in (512, 1024, 2048)
        )
        for name, product in products.items()
    }
    large = torch.ones(1 << 18, 1024)  # 1 GB, far more than any cache.
    reads = [large.sum, large.amax, partial(torch.mv, large, large[0])]
    if "oneDNN" in products:
        reads.append(partial(products["oneDNN"], large[:1], large))
    return flops | {"GB/s from memory": 1e-9 * large.nbytes / min(fastest(read, 3) for read in reads)}


if __name__ == "__main__":
    serve(limits)
