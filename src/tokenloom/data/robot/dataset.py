"""The data set of imitation learning: for each frame of a store, its observation and the action chunk from there."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokenloom.actions.geometry.paths import CodecState
from tokenloom.actions.kernels import parse
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.core.errors import DamagedError
from tokenloom.data.blocks import Checked, mapped
from tokenloom.data.examples import Example
from tokenloom.data.robot.cameras.cache import map_pixels
from tokenloom.data.store import StoreDataset
from tokenloom.robot.observation import Observation
from tokenloom.robot.processor import Processor
from tokenloom.robot.vision.resize import Pixels
from tokenloom.storage.records import parse_record
from tokenloom.storage.run_folder import FRAMES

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

    With `noise`, examples are augmented by state noise, history dropout, random shifts and `state_dropout`. All
    draw from numpy's global generator, which the trainer seeds for each micro-batch.
    """

    noise: float | None = None
    state_dropout: float | None = None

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
        robot = self.processor.robots[source.robot]
        settings = self.processor.settings
        start = source.starts[index]
        width, points = robot.space.width, len(robot.geometry.origin)
        states = source.frames[max(episode, frame + 1 - settings.history) : frame + 1, width:]
        frames_seen = vision.history if (vision := self.processor.vision) else 0
        seen = slice(max(episode, frame + 1 - frames_seen), frame + 1)
        return Sample(
            Observation(source.robot, states, source.tasks[task], tuple(each[seen] for each in self._checked[number])),
            CodecState(start[None, :points].copy(), start[None, points:].astype(np.int64)),
            source.tokens[first:stop].astype(np.int64),
            source.frames[frame : min(end, frame + settings.horizon), :width],
            source.frames[max(episode, frame - 1), :width],
        )

    def __getitem__(self, index: int) -> Example:
        return self.take([index])[0]

    def take(self, indices: Sequence[int]) -> list[Example]:
        """Samples whose prompts have one shape are encoded together, which is several times as fast."""
        groups: dict[tuple[int, str | None, int, bool], dict[int, Sample]] = defaultdict(dict)
        for place, index in enumerate(indices):
            sample, hides_state = self._augmented(self.sample(index))
            observation = sample.observation
            groups[observation.robot, observation.task, len(observation.states), hides_state][place] = sample
        examples: dict[int, Example] = {}
        for (*_, hides_state), samples in groups.items():
            examples |= zip(samples, self._encode(list(samples.values()), hides_state), strict=True)
        return [examples[place] for place in range(len(indices))]

    def _augmented(self, sample: Sample) -> tuple[Sample, bool]:
        """The sample with its noise and history dropout, and whether its state is hidden."""
        if self.noise is None:
            return sample, False
        observation = sample.observation
        recent = slice(-1 if np.random.random() < _HISTORY_DROPOUT else 0, None)
        states = observation.states[recent]
        images = tuple(frames[recent] for frames in observation.images)
        sigma = self.noise * self.processor.state_encoders[observation.robot].half_ranges
        states = states + sigma * np.random.standard_normal(states.shape)
        hides_state = bool(self.state_dropout and np.random.random() < self.state_dropout)
        observation = Observation(observation.robot, states, observation.task, images)
        return Sample(observation, sample.start, sample.tokens, sample.actions, sample.previous), hides_state

    def _encode(self, samples: list[Sample], hides_state: bool) -> Iterator[Example]:
        observations = [sample.observation for sample in samples]
        start = CodecState.joined([each.start for each in samples])
        coder = self.processor.coders[observations[0].robot]
        prompt = self.processor.encode(observations, start, hides_state)
        # A shorter chunk is padded with its first cursor, and the features of that are cut off again.
        cursors = coder.cursors(start)[:, None].repeat(max(len(sample.tokens) for sample in samples), axis=1)
        for own, sample in zip(cursors, samples, strict=True):
            own[: len(sample.tokens)] = parse.trace(
                coder.rules, coder.arms, own[0].copy(), sample.tokens, coder.horizon
            )
        features = prompt.features(cursors)
        images = self.processor.encode_images(observations, self.noise is not None)
        for row, sample in enumerate(samples):
            ids = np.concatenate([prompt.ids[row], sample.tokens])
            own_features = {name: values[row, : len(ids) - 1] for name, values in features.items()}
            own_features |= {name: frames[row] for name, frames in images.items()}
            yield Example(ids, np.arange(len(ids)) >= prompt.ids.shape[1], own_features)

    @cached_property
    def pixel_names(self) -> list[list[str]]:
        """For each source and camera, the name of its pixels in the frame cache."""
        stored = self.store.record.get("pixels", [[] for _ in self.store.sources])
        return parse_record(stored, list[list[str]], self.store.folder)

    @cached_property
    def pixels(self) -> list[list[Pixels]]:
        """For each source and camera, a prepared frame for each row of `SourceFiles.frames`."""
        folder, vision = self.store.frames, self.processor.vision
        cameras = vision.cameras if vision else ()
        if list(map(len, self.pixel_names)) != [len(cameras)] * len(self.sources):
            raise DamagedError(f"{self.store.folder} is damaged: its cameras disagree with its policy's. Delete it.")
        return [
            [map_pixels(folder, name, camera, len(source.frames)) for name, camera in zip(names, cameras, strict=True)]
            for source, names in zip(self.sources, self.pixel_names, strict=True)
        ]

    @cached_property
    def _checked(self) -> list[list[Checked]]:
        """A prepared store has block checksums of its pixels. A run checks its own at each launch."""
        return [
            [self.store.checked(f"{FRAMES}/{name}.pixels", pixels) for name, pixels in zip(names, own, strict=True)]
            for names, own in zip(self.pixel_names, self.pixels, strict=True)
        ]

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
            tasks = read_typed_json(folder / f"{number}.tasks", list[str])
            tokens = self.store.tokens(number, self.split)
            sources.append(SourceFiles(index, tasks, frames, tokens, chunks, starts))
        if self.store.vocab_size != processor.vocab_size or not all(s.is_in_bounds() for s in sources):
            raise damaged
        return sources


def read_typed_json(path: Path, schema: type[T]) -> T:
    try:
        return parse_record(json.loads(path.read_bytes()), schema, path)
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, RecursionError):
        raise DamagedError(f"{path} is damaged: it is missing, or is not valid JSON.") from None
