"""Sampling chunks of actions under the grammar, for a batch, and only as far as they are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tokenloom.actions.geometry import State
from tokenloom.actions.grammar import Grammar
from tokenloom.actions.motion import Floats
from tokenloom.actions.streams import StreamDecoder
from tokenloom.core.errors import require
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor


@dataclass(frozen=True)
class Request:
    """All that a chunk depends on."""

    robot: int
    task: str | None
    history: Floats  # (frames, S)
    start: State  # Of one row.
    generator: np.random.Generator


class Planner:
    """A network and its processor, with all that does not change from chunk to chunk."""

    def __init__(self, network: PolicyNetwork, processor: Processor) -> None:
        self.network, self.processor = network, processor
        with torch.no_grad():
            self.tables = network.tables()
        self.rules = [f.coder.rules_within(f.statistics.max_step, f.coder.horizon) for f in processor.features]

    def plan(self, requests: Sequence[Request], temperature: float) -> list["Plan"]:
        """Requests of one robot whose prefixes are equally long are decoded as one batch."""
        prefixes = [self.processor.prefix(r.robot, r.task, len(r.history)) for r in requests]
        groups: dict[tuple[int, int, int], list[int]] = {}
        for place, (request, prefix) in enumerate(zip(requests, prefixes, strict=True)):
            groups.setdefault((request.robot, len(prefix), len(request.history)), []).append(place)
        plans: dict[int, Plan] = {}
        for places in groups.values():
            batch = _Batch(self, [requests[i] for i in places], [prefixes[i] for i in places], temperature)
            plans |= {place: Plan(batch, row) for row, place in enumerate(places)}
        return [plans[place] for place in range(len(requests))]


@dataclass(frozen=True)
class Plan:
    """One chunk in the making."""

    _batch: "_Batch"
    _row: int

    def frames(self, count: int) -> list[Floats]:
        """Its first `count` actions, within the robot's limits."""
        while len(self._batch.frames[self._row]) < count:
            self._batch.advance()
        return self._batch.frames[self._row][:count]


class _Batch:
    def __init__(
        self, planner: Planner, requests: list[Request], prefixes: list[list[int]], temperature: float
    ) -> None:
        self._planner, self._requests, self._temperature = planner, requests, temperature
        processor, trunk, robot = planner.processor, planner.network.trunk, requests[0].robot
        self._features = features = processor.features[robot]
        coder, budget = features.coder, features.statistics.max_tokens
        needed = len(prefixes[0]) + budget - 1
        require(needed <= (trunk.max_positions or needed), "The task's text is too long for this policy's context.")
        self._start = State(np.vstack([r.start.points for r in requests]), np.vstack([r.start.steps for r in requests]))
        self._grammar = Grammar(coder, planner.rules[robot], self._start, coder.horizon, budget)
        self._decoders = [StreamDecoder(coder, request.start, None) for request in requests]
        self._history = np.stack([request.history for request in requests])
        self._seen = features.observe(self._history)
        self._ids, self._state = np.array(prefixes), trunk.new_state(len(requests), needed)
        self._first = True
        self.frames: list[list[Floats]] = [[] for _ in requests]

    @torch.no_grad()
    def advance(self) -> None:
        """Sample one more token for each chunk that is not complete."""
        planner, robot, device = self._planner, self._requests[0].robot, self._planner.tables[0].device
        processor, inputs = planner.processor, {}
        if self._first:
            inputs["observations"] = processor.observations(robot, self._seen)
        if self._first or processor.settings.cursor:
            steering = self._features.cursor(self._history[:, -1], self._start.points, self._grammar._cursors)
            inputs["cursors"] = processor.cursors(robot, self._seen[:, -1], steering)[:, None]
        if self._first:  # They belong to the end of the prefix.
            inputs = {k: np.pad(v, ((0, 0), (self._ids.shape[1] - v.shape[1], 0), (0, 0))) for k, v in inputs.items()}
        tensors = {name: torch.from_numpy(values).to(device) for name, values in inputs.items()}
        logits, self._state = planner.network(
            torch.from_numpy(self._ids).to(device), self._state, tables=planner.tables, **tensors
        )
        scores = logits[:, -1].float().cpu().numpy()
        require(np.isfinite(scores).all(), "The policy's logits are not numbers. Use an earlier checkpoint.")
        active = np.flatnonzero(~self._grammar.done)
        for row in active if self._temperature else ():
            scores[row] += self._temperature * self._requests[row].generator.gumbel(size=scores.shape[1])
        tokens = np.where(self._grammar.mask(), scores, -np.inf).argmax(axis=1)
        self._grammar.advance(tokens)
        for row in active:
            self.frames[row] += list(self._decoders[row].push(tokens[row]).clip(*self._features.robot.limits))
        self._ids, self._first = tokens[:, None], False
