"""The data set of imitation learning: for each frame of a store, its observation and the action chunk from there."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokenloom.actions.geometry.paths import CodecState
from tokenloom.actions.kernels import parse
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.core.errors import DamagedError
from tokenloom.data.examples import Example
from tokenloom.data.store import StoreDataset, mapped
from tokenloom.robot.observation import Observation
from tokenloom.robot.processor import Processor
from tokenloom.storage.records import parse_record

T = TypeVar("T")

_HISTORY_DROPOUT = 0.1  # The share of training examples that lose their history, since `Policy.plan` may have none.


@dataclass(frozen=True)
class Sample:
    """One frame of an episode, and the action chunk that begins there."""

    observation: Observation
    start: CodecState
    tokens: Integers
    actions: Floats  # The demonstrated actions of the chunk, as far as the episode goes.
    previous: Floats  # The action before the chunk, or its first action if the episode begins here.


@dataclass(frozen=True)
class SourceFiles:
    """The memory-mapped files of one split of one data source."""

    robot: int  # An index into `Processor.robots`.
    tasks: list[str]
    frames: Floats  # A row for each frame of either split: its action, then its state.
    tokens: np.ndarray
    # A row for each chunk: the start and stop of its tokens, its frame, the start and stop of its episode, its task.
    chunks: Integers
    starts: Floats  # A row for each chunk: the decoder's point before it, then its step.

    def is_in_bounds(self) -> bool:
        first, stop, frame, episode, end, task = self.chunks.T
        inside = (first >= 0) & (first < stop) & (stop <= len(self.tokens)) & (task >= 0) & (task < len(self.tasks))
        inside &= (episode >= 0) & (episode <= frame) & (frame < end) & (end <= len(self.frames))
        return len(self.starts) == len(self.chunks) and bool(inside.all())


@dataclass(frozen=True)
class RobotDataset(StoreDataset):
    """An example for each frame: a prompt and then an action chunk. The loss mask covers only the action tokens.

    With `noise`, examples are augmented by state noise and history dropout. Both draw from numpy's global
    generator, which the trainer seeds for each micro-batch.
    """

    noise: float | None = None

    @cached_property
    def processor(self) -> Processor:
        return Processor.read(self.store.folder, self.store.record.get("policy"))

    @cached_property
    def counts(self) -> list[int]:
        return [len(source.chunks) for source in self.sources]

    @cached_property
    def lengths(self) -> Integers:
        """The number of input positions of each example, without history dropout."""
        lengths = []
        for source in self.sources:
            first, stop, frame, episode, _, task = source.chunks.T
            texts = np.array([len(self.processor.prompt_ids(source.robot, text, 0)) for text in source.tasks], int)
            history = np.minimum(frame - episode + 1, self.processor.settings.history)
            lengths.append(texts[task] + history + stop - first - 1)
        return np.concatenate(lengths)

    def sample(self, index: int) -> Sample:
        number, index = self.locate(index)
        source = self.sources[number]
        first, stop, frame, episode, end, task = source.chunks[index].tolist()
        robot, settings, start = self.processor.robots[source.robot], self.processor.settings, source.starts[index]
        width, points = robot.space.width, len(robot.geometry.origin)
        states = source.frames[max(episode, frame + 1 - settings.history) : frame + 1, width:]
        return Sample(
            Observation(source.robot, states, source.tasks[task]),
            CodecState(start[None, :points].copy(), start[None, points:].astype(np.int64)),
            source.tokens[first:stop].astype(np.int64),
            source.frames[frame : min(end, frame + settings.horizon), :width],
            source.frames[max(episode, frame - 1), :width],
        )

    def __getitem__(self, index: int) -> Example:
        sample = self.sample(index)
        observation, coder = sample.observation, self.processor.coders[sample.observation.robot]
        if self.noise is not None:
            states = observation.states[-1:] if np.random.random() < _HISTORY_DROPOUT else observation.states
            sigma = self.noise * self.processor.state_encoders[observation.robot].half_ranges
            observation = replace(observation, states=states + sigma * np.random.standard_normal(states.shape))
        prompt = self.processor.encode([observation], sample.start)
        cursors = parse.trace(coder.rules, coder.arms, coder.cursors(sample.start)[0], sample.tokens, coder.horizon)
        features = {name: batch[0] for name, batch in prompt.features(cursors[None]).items()}
        ids = np.concatenate([prompt.ids[0], sample.tokens])
        return Example(ids, np.arange(len(ids)) >= prompt.ids.shape[1], features)

    @cached_property
    def sources(self) -> list[SourceFiles]:
        folder, processor, sources = self.store.folder, self.processor, []
        damaged = DamagedError(f"{folder} is damaged: its chunks lie outside its files. Delete it.")
        for number, record in enumerate(self.store.record["sources"]):
            if (index := parse_record(record.get("robot"), int, folder)) not in range(len(processor.robots)):
                raise damaged
            robot, stem = processor.robots[index], f"{number}.{self.split}"
            frames = mapped(folder / f"{number}.frames", "<f8", robot.space.width + robot.state_width)
            chunks = mapped(folder / f"{stem}.chunks", "<i8", 6)
            starts = mapped(folder / f"{stem}.starts", "<f8", len(robot.geometry.origin) + len(robot.geometry.grid))
            tasks, tokens = read_json(folder / f"{number}.tasks", list[str]), self.store.tokens(number, self.split)
            sources.append(SourceFiles(index, tasks, frames, tokens, chunks, starts))
        if self.store.vocab_size != processor.vocab_size or not all(s.is_in_bounds() for s in sources):
            raise damaged
        return sources


def read_json(path: Path, schema: type[T]) -> T:
    try:
        return parse_record(json.loads(path.read_bytes()), schema, path)
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, RecursionError):
        raise DamagedError(f"{path} is damaged: it is missing, or is not valid JSON.") from None
