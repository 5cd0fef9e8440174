"""The examples of a store of demonstrations: one for each frame."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.actions import parse
from tokenloom.actions.geometry import State
from tokenloom.actions.motion import Floats, Integers
from tokenloom.core.errors import DamagedError, malformed
from tokenloom.data.examples import Example
from tokenloom.data.store import Split, Store, mapped
from tokenloom.robot.processor import Processor

_FORGETTING = 0.1  # The share of training examples that lose their history, as `Policy.plan` may have none.


@dataclass(frozen=True)
class Sample:
    """One frame of an episode, and the chunk that begins there."""

    robot: int
    task: str
    history: Floats  # (up to policy.history, S)
    start: State
    tokens: Integers
    actions: Floats  # The chunk's own, as far as the episode goes.
    previous: Floats | None  # The action before it.


@dataclass(frozen=True)
class _Source:
    robot: int
    tasks: list[str]
    frames: Floats  # Each one's action, then its state.
    tokens: NDArray[Any]
    chunks: Integers  # Its first token and the one after its last; its frame; its episode's first and end; its task.
    starts: Floats  # The decoder's point, then its step.

    def is_sound(self) -> bool:
        first, stop, frame, episode, end, task = self.chunks.T
        inside = (first >= 0) & (first < stop) & (stop <= len(self.tokens)) & (task >= 0) & (task < len(self.tasks))
        inside &= (episode >= 0) & (episode <= frame) & (frame < end) & (end <= len(self.frames))
        texts = isinstance(self.tasks, list) and all(isinstance(text, str) for text in self.tasks)
        return texts and self.robot >= 0 and len(self.starts) == len(self.chunks) and bool(inside.all())


@dataclass(frozen=True)
class RobotExamples:
    """Only the chunk's tokens are scored. With `noise`, states are disturbed by numpy's global generator."""

    store: Store
    split: Split
    noise: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.store, self.split, self.noise)

    @cached_property
    def processor(self) -> Processor:
        return Processor.read(self.store.folder, self.store.record.get("policy", {}))

    @cached_property
    def counts(self) -> list[int]:
        return [source[self.split]["frames"] for source in self.store.record["sources"]]

    @cached_property
    def lengths(self) -> Integers:
        lengths, history = [], self.processor.settings.history or 1
        for source in self._sources:
            first, stop, frame, episode, _, task = source.chunks.T
            texts = np.array([len(self.processor.prefix(source.robot, text, 0)) for text in source.tasks])
            lengths.append(texts[task] + np.minimum(frame - episode + 1, history) + stop - first - 1)
        return np.concatenate(lengths)

    def __len__(self) -> int:
        return sum(self.counts)

    def moment(self, index: int) -> Sample:
        for source, count in zip(self._sources, self.counts, strict=True):  # noqa: B007
            if index < count:
                break
            index -= count
        first, stop, frame, episode, end, task = source.chunks[index].tolist()
        robot, settings, start = self.processor.robots[source.robot], self.processor.settings, source.starts[index]
        width, points = robot.space.width, len(robot.geometry.origin)
        return Sample(
            source.robot,
            source.tasks[task],
            source.frames[max(episode, frame + 1 - (settings.history or 1)) : frame + 1, width:],
            State(start[None, :points].copy(), start[None, points:].astype(np.int64)),
            source.tokens[first:stop].astype(np.int64),
            source.frames[frame : min(end, frame + (settings.horizon or 1)), :width],
            source.frames[frame - 1, :width] if frame > episode else None,
        )

    def __getitem__(self, index: int) -> Example:
        processor, moment = self.processor, self.moment(index)
        features, history = processor.features[moment.robot], moment.history
        if self.noise is not None:
            history = history[-1:] if np.random.random() < _FORGETTING else history
            history = history + self.noise * self._spreads[moment.robot] * np.random.standard_normal(history.shape)
        prefix = processor.prefix(moment.robot, moment.task, len(history))
        seen, coder = features.observe(history), features.coder
        shown = moment.tokens if processor.settings.cursor else moment.tokens[:1]
        traced = parse.trace(coder.rules, coder.arms, coder.cursors(moment.start)[0], shown, coder.horizon)
        ids, present = np.concatenate([prefix, moment.tokens]), len(prefix) - 1
        observations, cursors = (np.zeros((len(ids) - 1, width), np.float32) for width in processor.widths)
        observations[len(prefix) - len(history) : len(prefix)] = processor.observations(moment.robot, seen)
        steering = features.cursor(history[-1], moment.start.points, traced)
        cursors[present : present + len(shown)] = processor.cursors(moment.robot, seen[-1], steering)
        return Example(ids, np.arange(len(ids)) > present, {"observations": observations, "cursors": cursors})

    @cached_property
    def _spreads(self) -> list[Floats]:
        """Half the range of each state column. That of an angle's sine is about 1, as befits radians."""
        pairs = zip(self.processor.robots, self.processor.statistics, strict=True)
        gains = [np.array(statistics.readings.gains[: robot.state_width]) for robot, statistics in pairs]
        return [np.divide(1, each, out=np.zeros_like(each), where=each > 0) for each in gains]

    @cached_property
    def _sources(self) -> list[_Source]:
        with malformed(self.store.folder):
            sources = self._map()
            if self.store.record["vocab_size"] == self.processor.vocab_size and all(s.is_sound() for s in sources):
                return sources
        raise DamagedError(f"{self.store.folder} is damaged: its chunks lie outside its files. Delete it.")

    def _map(self) -> list[_Source]:
        sources, folder = [], self.store.folder
        for number, about in enumerate(self.store.record["sources"]):
            robot, own = self.processor.robots[about["robot"]], f"{number}.{self.split}"
            sources.append(
                _Source(
                    about["robot"],
                    json.loads((folder / f"{number}.tasks").read_bytes()),
                    mapped(folder / f"{number}.frames", "<f8", robot.space.width + robot.state_width),
                    self.store.tokens(number, self.split),
                    mapped(folder / f"{own}.chunks", "<i8", 6),
                    mapped(folder / f"{own}.starts", "<f8", len(robot.geometry.origin) + len(robot.geometry.grid)),
                )
            )
        return sources
