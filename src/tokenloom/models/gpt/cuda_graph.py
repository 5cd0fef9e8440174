"""One decoding step of a GPT as a CUDA graph, which launches its hundreds of small kernels at once."""

import torch
from torch import Tensor

from tokenloom.models.gpt.network import GPT, KVCache


class CudaGraphStep:
    """A graph has fixed addresses and shapes, so each KV cache gets its own. It attends to all slots, masked."""

    def __init__(self, model: GPT) -> None:
        self._model = model
        self._entries: Tensor | None = None

    def __call__(self, ids: Tensor, state: KVCache) -> tuple[Tensor, KVCache]:
        positions = torch.tensor(state.lengths)[:, None]
        if state.entries is not self._entries:
            self._capture(ids.clone(), positions.to(ids.device), state.entries)
        self._ids.copy_(ids)
        self._positions.copy_(positions)
        self._graph.replay()
        state.lengths = [length + 1 for length in state.lengths]
        return self._logits.clone(), state

    def _capture(self, ids: Tensor, positions: Tensor, entries: Tensor) -> None:
        self._ids, self._positions, self._entries, self._graph = ids, positions, entries, torch.cuda.CUDAGraph()
        with torch.cuda.device(ids.device):
            # Warm up before the capture, since libraries allocate on first use. This writes what the replay will.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                fixed_step(self._model, ids, positions, entries)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self._graph):
                self._logits = fixed_step(self._model, ids, positions, entries)


def fixed_step(model: GPT, ids: Tensor, positions: Tensor, entries: Tensor) -> Tensor:
    """The logits after one token a row, by operations whose shapes do not depend on the positions."""
    return model.logits(model.transform_at(model.embed_tokens(ids), positions, entries, entries.shape[-2]))
