"""Decoding steps of a GPT as CUDA graphs, each of which launches its hundreds of small kernels at once.

A graph has fixed addresses and shapes. So each sequence keeps a slot in one KV cache that outlives it, and there is a
graph for each bucket of slots and of lengths. Sequences then join and leave without a copy or a new capture.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.core.arithmetic import ceil_div
from tokenloom.models.gpt.network import GPT, KVCache

Forward = Callable[[], Tensor]

_MIN_CAPACITY = 256


@dataclass
class SlotCache(KVCache):
    """A KV cache whose rows are some of the slots of `entries`. A selection shares them, and frees the others."""

    slots: list[int]

    def row(self, row: int) -> Tensor:
        return self.entries[:, :, self.slots[row]]

    def select(self, rows: Sequence[int]) -> "SlotCache":
        return SlotCache(self.entries, [self.lengths[row] for row in rows], [self.slots[row] for row in rows])


class _Graph(NamedTuple):
    ids: Tensor
    positions: Tensor
    replay: Forward


class CudaGraphStep:
    """A `SlottedStep`. It serves one batch at a time, and its KV cache only grows."""

    def __init__(self, model: GPT) -> None:
        self._model, self._entries = model, model.new_state(0, 0).entries
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._capture: Callable[[Forward], Forward]

    def make_room(self, state: SlotCache | None, rows: int, capacity: int) -> SlotCache:
        kept = state or SlotCache(self._entries, [], [])
        slots, room = self._entries.shape[2], self._entries.shape[4]
        if rows > slots or capacity > room:  # The graphs hold the addresses of the old cache.
            self._graphs.clear()
            self._capture = Capture(self._entries.device)
            slots = max(slots, bucket(rows))
            room = max(room, self._capacity_bucket(capacity))
            self._entries = self._model.new_state(slots, room).entries
            moved = SlotCache(self._entries, list(kept.lengths), list(range(len(kept.slots))))
            for row in moved.slots:
                moved.put(row, kept.select([row]))
            kept = moved
        free = sorted(set(range(slots)) - set(kept.slots))[: rows - len(kept.slots)]
        return SlotCache(self._entries, kept.lengths + [0] * len(free), kept.slots + free)

    def __call__(self, ids: Tensor, state: SlotCache) -> tuple[Tensor, SlotCache]:
        graph = self._graph(bucket(max(state.slots) + 1), self._capacity_bucket(max(state.lengths) + 1), state)
        slots = torch.tensor(state.slots, device=ids.device)
        graph.ids.index_copy_(0, slots, ids)
        graph.positions.copy_(_positions(state, len(graph.ids)))
        state.lengths = [length + 1 for length in state.lengths]
        return graph.replay().index_select(0, slots), state  # This copies, before another replay overwrites them.

    def _graph(self, slots: int, end: int, state: SlotCache) -> _Graph:
        if (slots, end) not in self._graphs:
            # A capture runs the step once. At these positions, it writes only what the replay then overwrites.
            positions = _positions(state, slots).to(self._entries.device)
            ids = torch.zeros_like(positions)
            step = partial(fixed_step, self._model, ids, positions, self._entries[:, :, :slots, :, :end])
            self._graphs[slots, end] = _Graph(ids, positions, self._capture(step))
        return self._graphs[slots, end]

    def _capacity_bucket(self, tokens: int) -> int:
        return min(bucket(max(tokens, _MIN_CAPACITY)), self._model.max_positions)


class Capture:
    """Turns functions of fixed tensors into CUDA graphs. They run one at a time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Forward) -> Forward:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        with torch.cuda.device(stream.device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                forward()  # Libraries allocate on first use, which a capture does not allow.
            torch.cuda.current_stream().wait_stream(stream)
            # Other threads of the program may use the GPU meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def fixed_step(model: GPT, ids: Tensor, positions: Tensor, entries: Tensor) -> Tensor:
    """The logits after one token a row, by operations whose shapes do not depend on the positions."""
    return model.logits(model.transform_at(model.embed_tokens(ids), positions, entries, entries.shape[-2]))


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    unit = 1 << max(0, size.bit_length() - 2)
    return ceil_div(size, unit) * unit


def _positions(state: SlotCache, slots: int) -> Tensor:
    """Where each slot's next token goes, as (slots, 1). A free slot decodes at position 0, and is ignored."""
    lengths = dict(zip(state.slots, state.lengths, strict=True))
    return torch.tensor([[lengths.get(slot, 0)] for slot in range(slots)])
