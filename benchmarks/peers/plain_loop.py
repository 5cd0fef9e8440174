"""A plain PyTorch loop of our own that follows nanoGPT's CPU recipe, and stands in for it.

python benchmarks/peers/plain_loop.py TEXT OUT SEED

It prints the loss on the whole validation split, and the seconds that this last scoring took.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
BATCH, STEPS, WARMUP, PEAK, FLOOR = 12, 2000, 100, 1e-3, 1e-4
VALIDATE_EVERY, VALIDATION_BATCHES = 250, 20


def linear(inputs, outputs, std=0.02):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        small = 0.02 / math.sqrt(2 * LAYERS)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), linear(WIDTH, 3 * WIDTH))
        self.out = linear(WIDTH, WIDTH, small)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False), linear(WIDTH, 4 * WIDTH), nn.GELU(), linear(4 * WIDTH, WIDTH, small)
        )

    def forward(self, x):
        heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=2))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Network(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(characters, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.trunk = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows):
        """The mean loss of (batch, CONTEXT + 1) ids."""
        hidden = self.trunk(F.embedding(windows[:, :-1], self.table) + self.places)
        return F.cross_entropy(F.linear(hidden, self.table).flatten(0, 1), windows[:, 1:].flatten())


def draw(ids):
    return ids.unfold(0, CONTEXT + 1, 1)[torch.randint(len(ids) - CONTEXT, (BATCH,))]


def rate(step):
    if step < WARMUP:
        return PEAK * (step + 1) / (WARMUP + 1)
    return FLOOR + (PEAK - FLOOR) * math.cos(math.pi / 2 * (step - WARMUP) / (STEPS - WARMUP)) ** 2


@torch.no_grad()
def score(network, batches):
    return sum(network(batch).item() * len(batch) for batch in batches) / sum(map(len, batches))


def main(text, out, seed):
    torch.manual_seed(int(seed))
    alphabet, ids = np.unique(np.fromfile(text, np.uint8), return_inverse=True)
    training, held_out = torch.from_numpy(ids).tensor_split([int(0.9 * len(ids))])
    network, best = Network(len(alphabet)), math.inf
    groups = [
        {"params": [p for p in network.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS + 1):
        if step % VALIDATE_EVERY == 0:
            losses = [score(network, [draw(ids) for _ in range(VALIDATION_BATCHES)]) for ids in (training, held_out)]
            if step and losses[1] < best:
                best = losses[1]
                torch.save([network.state_dict(), optimizer.state_dict()], Path(out, "best.pt"))
        if step < STEPS:
            for group in optimizer.param_groups:
                group["lr"] = rate(step)
            network(draw(training)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    start = time.perf_counter()
    loss = score(network, held_out.unfold(0, CONTEXT + 1, CONTEXT).split(64))
    print(json.dumps({"loss": loss, "scoring_seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
