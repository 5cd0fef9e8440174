"""Running a model over several growing sequences: prefill each, then advance all together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.models.base import Model, StatefulModel
from tokenloom.models.gpt.cuda_step import CudaStep
from tokenloom.models.gpt.network import GPT, KVCache
from tokenloom.models.layers import Linear
from tokenloom.models.lstm.network import LSTM
from tokenloom.text.chat import common_length

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]


def quick_step(model: Any) -> Step:
    """What takes one more token for each row soonest. Only a GPT as it was built has a shorter way."""
    plain = type(model) is GPT and not model.training and model.norm.weight.dtype == torch.float32
    modules: list[nn.Module] = list(model.modules()) if plain else []
    projections = (m for name, m in model.named_modules() if name.endswith("_proj"))
    if plain and all(type(m) is Linear for m in projections) and not any(m._forward_hooks for m in modules):
        if model.norm.weight.is_cpu:
            from tokenloom.models.gpt.cpu_step import CpuStep  # numba takes a while to import.

            return CpuStep(model)
        if model.norm.weight.is_cuda:
            return CudaStep(model)
    return model


class CachedDecoder:
    """Each prompt is read alone into its own row of the state, so no padding can change an answer.

    When a row's state is full, it starts again from the last half of its tokens. That costs one
    prefill every half a context, where a window that slid by one token would cost one a token.
    """

    def __init__(self, model: StatefulModel, step: Step, device: torch.device) -> None:
        self._model, self._step, self._device = model, step, device
        self._windows: list[list[int]] = []
        self._state: Any = None
        self._capacity = 0
        self.logits = torch.empty(0)

    def add(self, prompts: Sequence[list[int]], room: int, keep: bool) -> None:
        """Begin new rows, after the present ones or in their place. A lone prompt reuses what was read of it."""
        old, windows, capacity = self._state, self._windows, self._capacity
        kept = len(windows) if keep else 0
        self._capacity = max(capacity if keep else 0, max(map(len, prompts)) + room)
        self._capacity = min(self._capacity, self._model.max_positions or self._capacity)
        self._windows = windows[:kept] + [prompt[-self._capacity :] for prompt in prompts]
        if keep and self._capacity == capacity:  # One copy, with placeholders for the new rows.
            self._state = old.select([*range(kept), *[0] * len(prompts)])
        else:
            self._state = self._model.new_state(len(self._windows), self._capacity)
            for row in range(kept):
                self._state.put(row, old.select([row]))
        past = (windows[0], old) if len(windows) == len(self._windows) == 1 else None
        new = [self._prefill(row, past) for row in range(kept, len(self._windows))]
        self.logits = torch.stack([*self.logits[:kept], *new])

    def advance(self, tokens: dict[int, int]) -> None:
        """Append a token to each row named. The other rows end, and the rest close ranks."""
        if len(tokens) < len(self._windows):
            self._state = self._state.select(list(tokens))
            self._windows = [self._windows[row] for row in tokens]
        for row, token in enumerate(tokens.values()):
            if len(self._windows[row]) == self._capacity:
                del self._windows[row][: (self._capacity + 1) // 2]
                self._prefill(row)
            self._windows[row].append(token)
        ids = torch.tensor(list(tokens.values()), device=self._device)[:, None]
        logits, self._state = self._step(ids, self._state)
        self.logits = logits[:, -1]

    def _prefill(self, row: int, past: tuple[list[int], Any] | None = None) -> Tensor:
        window, known = self._windows[row], 0
        state, logits = self._model.new_state(1, len(window)), torch.empty(1, 1, 0)
        if past:
            known = common_length(past[0], window[:-1])
            if isinstance(past[1], KVCache):  # It can forget its last tokens. Other states cannot.
                past[1].lengths = [known]
            elif known < len(past[0]):
                known = 0
            if known:
                state.put(0, past[1])
        if window:  # With a context of one token, nothing is left after a restart.
            ids = torch.tensor([window[known:]], device=self._device)
            short = ids.shape[1] <= getattr(self._step, "most_tokens", 0)
            logits, state = self._step(ids, state) if short else _read(self._model, ids, state)
        self._state.put(row, state)
        return logits[0, -1]


def _read(model: Any, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
    """As calling the model, but where it can, with the logits of the last position alone."""
    if type(model) not in (GPT, LSTM):
        return model(ids, state)
    hidden, state = model.transform(model.embed_tokens(ids), state)
    return model.logits(hidden[:, -1:]), state


class PlainDecoder:
    """For a model without a state: it reads the last `context` tokens of each row at every step."""

    def __init__(self, model: Model, context: int | None, device: torch.device) -> None:
        self._model, self._context, self._device = model, context or 0, device
        self._windows: list[list[int]] = []

    def add(self, prompts: Sequence[list[int]], room: int, keep: bool) -> None:
        self._read([*self._windows, *prompts] if keep else prompts)

    def advance(self, tokens: dict[int, int]) -> None:
        self._read([[*self._windows[row], token] for row, token in tokens.items()])

    def _read(self, rows: Sequence[list[int]]) -> None:
        self._windows = [row[-self._context :] for row in rows]
        ids = (torch.tensor([window], device=self._device) for window in self._windows)
        self.logits = torch.stack([self._model(row)[0][0, -1] for row in ids])
