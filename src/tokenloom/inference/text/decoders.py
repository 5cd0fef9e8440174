"""Incremental decoding of a batch of sequences: prefill each one, then decode all together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom.models.network import DecodeStep, Model, RewindableState, SlottedStep, StatefulModel, is_stock
from tokenloom.text.replies import common_prefix_length


def decode_step(model: Any) -> DecodeStep:
    """The fastest function that takes one more token for each row. It may be the model itself."""
    return (model.fast_decode_step() if is_stock(model) else None) or model


class CachedDecoder:
    """Decodes with a KV cache or a recurrent state. Each prompt is prefilled alone, so no padding can change a result.

    When a row's state is full, it starts again from the last half of its tokens. That costs one
    prefill every half a context, where a window that slid by one token would cost one a token.
    """

    def __init__(self, model: StatefulModel, step: DecodeStep, device: torch.device) -> None:
        self._model, self._step, self._device = model, step, device
        self._windows: list[list[int]] = []
        self._state: Any = None
        self._capacity = 0
        self.logits = torch.empty(0)

    def add(self, prompts: Sequence[list[int]], max_tokens: int, keep: bool) -> None:
        """Begin new rows, after the present ones or in their place. A lone prompt reuses its cached prefix."""
        old, windows, capacity = self._state, self._windows, self._capacity
        kept = len(windows) if keep else 0
        self._capacity = max(capacity if keep else 0, max(map(len, prompts)) + max_tokens)
        self._capacity = min(self._capacity, self._model.max_positions or self._capacity)
        self._windows = windows[:kept] + [prompt[-self._capacity :] for prompt in prompts]
        if isinstance(self._step, SlottedStep):
            self._state = self._step.make_room(old if keep else None, len(self._windows), self._capacity)
        elif keep and self._capacity == capacity:  # One copy, with placeholders for the new rows.
            self._state = old.select([*range(kept), *[0] * len(prompts)])
        else:
            self._state = self._model.new_state(len(self._windows), self._capacity)
            for row in range(kept):
                self._state.put(row, old.select([row]))
        past = (windows[0], old) if len(windows) == len(self._windows) == 1 else None
        new = [self._prefill(row, past) for row in range(kept, len(self._windows))]
        self.logits = torch.stack([*self.logits[:kept], *new])

    def advance(self, tokens: dict[int, int]) -> None:
        """Append a token to each row named. The other rows end, and are removed."""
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
        window, cached = self._windows[row], 0
        state = self._model.new_state(1, len(window))
        logits = torch.empty(1, 1, 0)
        if past:
            cached = common_prefix_length(past[0], window[:-1])
            if isinstance(past[1], RewindableState):
                past[1].rewind_to(cached)
            elif cached < len(past[0]):
                cached = 0
            if cached:
                state.put(0, past[1])
        if window:  # With a context of one token, nothing is left after a restart.
            ids = torch.tensor([window[cached:]], device=self._device)
            short = ids.shape[1] <= getattr(self._step, "max_prefill_tokens", 0)
            logits, state = self._step(ids, state) if short else _prefill_forward(self._model, ids, state)
        self._state.put(row, state)
        return logits[0, -1]


def _prefill_forward(model: Any, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
    """A forward pass that computes the logits of the last position alone, where the model allows that."""
    if not is_stock(model):
        return model(ids, state)
    hidden, state = model.trunk(ids, state)
    return model.logits(hidden[:, -1:]), state


class PlainDecoder:
    """Decodes a model without a state, which reads the last `context` tokens of each row at every step."""

    def __init__(self, model: Model, context: int | None, device: torch.device) -> None:
        self._model, self._context, self._device = model, context or 0, device
        self._windows: list[list[int]] = []

    def add(self, prompts: Sequence[list[int]], max_tokens: int, keep: bool) -> None:
        self._read([*self._windows, *prompts] if keep else prompts)

    def advance(self, tokens: dict[int, int]) -> None:
        self._read([[*self._windows[row], token] for row, token in tokens.items()])

    def _read(self, rows: Sequence[list[int]]) -> None:
        self._windows = [row[-self._context :] for row in rows]
        ids = (torch.tensor([window], device=self._device) for window in self._windows)
        self.logits = torch.stack([self._model(row)[0][0, -1] for row in ids])
