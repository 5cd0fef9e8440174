"""The processor, a policy's counterpart of a tokenizer: it turns observations into the network's inputs.

The training data set and the action sampler both call `Processor.encode`, so training and acting cannot drift apart.
A sequence is a prompt, made of the task's text and a placeholder for each frame of history, and then an action chunk:

    ids             task  task  robot  robot  a0  a1  ...
    observations                s-1    s0
    cursors                            c0     c1  c2  ...

The two rows of continuous features are embedded and added to the token embeddings. Cursor ci describes the chunk
before its token ai. The vocabulary holds the codec's ids, then a placeholder for each robot, then the text's ids.
The frames of each camera are a feature of the whole sequence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tokenloom.actions.coder import CodecSpec, Coder
from tokenloom.actions.geometry.paths import CodecState, offsets_of
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.storage import read_codec, write_codec
from tokenloom.actions.vocabulary import MAX_CHUNK_CELLS
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.robot.config import PolicyConfig, RobotConfig, changeable
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.envelope import Envelope
from tokenloom.robot.modalities.cursor import CursorEncoder
from tokenloom.robot.modalities.images import ImageEncoder
from tokenloom.robot.modalities.state import StateEncoder
from tokenloom.robot.modalities.task import TaskVocabulary
from tokenloom.robot.observation import Observation
from tokenloom.robot.record import PolicySettings
from tokenloom.robot.statistics import Statistics, estimated_envelope
from tokenloom.robot.vision.record import Vision
from tokenloom.storage.records import parse_record
from tokenloom.text.files import TokenizerRecord, read_tokenizer, write_tokenizer

T = TypeVar("T", PolicySettings, RobotConfig)


@dataclass(frozen=True)
class Processor:
    """Everything that a policy consists of besides its network. Each tuple and list has an item for each robot."""

    settings: PolicySettings
    codec: CodecSpec
    robots: tuple[Robot, ...]
    statistics: tuple[Statistics, ...]
    tasks: TaskVocabulary
    vision: Vision | None = None

    def encode(self, observations: Sequence[Observation], start: CodecState, hides_state: bool = False) -> "Prompt":
        """The network's inputs for a batch of observations, whose action chunks begin at the rows of `start`.

        The observations must be of one robot, with equally long histories and prompts. `hides_state` is state dropout.
        """
        return Prompt(self, observations, start, hides_state)

    def encode_images(self, observations: Sequence[Observation], shifted: bool = False) -> dict[str, np.ndarray]:
        """The network's inputs from the cameras, if the policy has any. `shifted` is for data augmentation."""
        return self._image_encoder([each.images for each in observations], shifted) if self._image_encoder else {}

    def with_settings(self, policy: PolicyConfig, robots: Mapping[int, RobotConfig]) -> "Processor":
        """This processor with those of the given settings that may change. `robots` has them by each robot's index."""

        def changed(old: T, new: PolicyConfig | RobotConfig) -> T:
            values = {name: getattr(new, name) for name in changeable(type(new))}
            return replace(old, **{name: value for name, value in values.items() if value not in (None, ())})

        own = [replace(r, settings=changed(r.settings, robots.get(n, r.settings))) for n, r in enumerate(self.robots)]
        return replace(self, settings=changed(self.settings, policy), robots=tuple(own))

    def prompt_ids(self, robot: int, task: str | None, history: int) -> list[int]:
        """The ids before an action chunk, for an observation with `history` frames."""
        first_robot = self.codec.vocabulary.size
        return self.tasks.ids(task, first_robot + len(self.robots)) + [first_robot + robot] * history

    @cached_property
    def coders(self) -> list[Coder]:
        return [Coder(self.codec, robot.space, robot.settings.fps) for robot in self.robots]

    @cached_property
    def envelopes(self) -> list[Envelope]:
        pairs = zip(self.robots, self.statistics, strict=True)
        return [each.envelope or estimated_envelope(robot, each, self.codec.horizon) for robot, each in pairs]

    @cached_property
    def state_encoders(self) -> list[StateEncoder]:
        return list(map(StateEncoder, self.robots, self.statistics))

    @cached_property
    def cursor_encoders(self) -> list[CursorEncoder]:
        return list(map(CursorEncoder, self.robots, (each.points for each in self.statistics), self.coders))

    @cached_property
    def _image_encoder(self) -> ImageEncoder | None:
        return ImageEncoder(self.vision) if self.vision else None

    @cached_property
    def columns(self) -> dict[str, list[int]]:
        """For each kind of feature: the first column of each robot, which has columns of its own, and then the width.

        Column 0 is 1 at the positions that have the feature. A cursor comes with a copy of the present observation.
        """
        observed = np.array([encoder.width for encoder in self.state_encoders])
        widths = {"observations": observed, "cursors": observed + [encoder.width for encoder in self.cursor_encoders]}
        return {name: (1 + offsets_of(each)).tolist() for name, each in widths.items()}

    @property
    def vocab_size(self) -> int:
        return self.codec.vocabulary.size + len(self.robots) + self.tasks.size

    @property
    def shape(self) -> tuple[np.ndarray, bool, tuple[int, int], Vision | None]:
        """What a `PolicyNetwork` is built from: token features, whether it embeds them, input widths, and cameras."""
        widths = self.columns["observations"][-1], self.columns["cursors"][-1]
        return self.codec.vocabulary.features(), self.settings.motion_embeddings, widths, self.vision

    @property
    def acting(self) -> dict[str, Any]:
        """The part of the stored JSON that `with_settings` can change."""
        return {"settings": to_dict(self.settings), "robots": to_dict(self.robots)}

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the codec and the tasks' tokenizer. Returns the JSON that `read` needs beside them."""
        write_codec(folder, self.codec)
        content = self.acting | {"statistics": to_dict(self.statistics)}
        content |= {"task_texts": to_dict(self.tasks.texts), "untold_task": self.tasks.untold}
        content |= {"vision": to_dict(self.vision)} if self.vision else {}
        return content | {"codec": self.codec.fingerprint, "tasks": write_tokenizer(folder, self.tasks.tokenizer)}

    @classmethod
    def read(cls, folder: Path, content: Any) -> "Processor":
        """The inverse of `write`. Anyone may have edited the files, so all is checked before a kernel sees it."""
        source = f"The policy in {folder}"
        record = parse_record(content, _PolicyRecord, source)
        try:
            # The schema lets two things pass that the reader of settings refuses: an unknown key, which might limit a
            # robot, and a number that is not finite.
            from_dict(_PolicyRecord, content)
        except InputError as error:
            raise DamagedError(f"{source} is damaged: {error}") from None
        spec, _ = read_codec(folder)
        require(
            spec.fingerprint == record.codec,
            f"The codec in {folder} is not the one that this policy was trained with: its ids would mean other motion.",
        )
        tasks = TaskVocabulary(read_tokenizer(folder, record.tasks), record.task_texts, record.untold_task)
        processor = cls(record.settings, spec, record.robots, record.statistics, tasks, record.vision)
        if not (
            0 < len(record.robots) == len(record.statistics)
            and record.settings.horizon == spec.horizon <= MAX_CHUNK_CELLS
            and spec.rate is None
            and all(map(_is_consistent, record.robots, record.statistics, processor.coders))
        ):
            raise DamagedError(f"{source} is damaged: its robots, statistics and codec disagree.")
        return processor


class Prompt:
    """The network's inputs for a batch of observations. `Processor.encode` makes it."""

    def __init__(
        self, processor: Processor, observations: Sequence[Observation], start: CodecState, hides_state: bool
    ) -> None:
        self._processor = processor
        self._robot = observations[0].robot
        self._starts = start.points
        self._states = np.array([each.states for each in observations])
        self._observed = processor.state_encoders[self._robot](self._states, hides_state)
        self._hides_state = hides_state
        self.ids = np.array([processor.prompt_ids(each.robot, each.task, len(each.states)) for each in observations])
        """(batch, P): the ids before the action tokens."""

    def features(self, cursors: Integers) -> dict[str, np.ndarray]:
        """The features (batch, P + T - 1, width) of the prompt and the action tokens after it, all but the last.

        `cursors` (batch, T, ...) are those before each of T action tokens. Training passes those of a whole chunk
        (teacher forcing), and acting passes the first (prefill).
        """
        prompt, length = self.ids.shape[1], self.ids.shape[1] + cursors.shape[1] - 1
        shown = cursors if self._processor.settings.cursor else cursors[:, :1]
        return {
            "observations": self._lay_out("observations", length, prompt - self._states.shape[1], [self._observed]),
            "cursors": self._lay_out("cursors", length, prompt - 1, self._cursor_parts(shown)),
        }

    def step_features(self, cursors: Integers) -> dict[str, np.ndarray]:
        """The features (batch, 1, width) of one action token, for a decoding step with a KV cache."""
        if not self._processor.settings.cursor:
            return {}
        return {"cursors": self._lay_out("cursors", 1, 0, self._cursor_parts(cursors))}

    def _cursor_parts(self, cursors: Integers) -> list[Floats]:
        encoder = self._processor.cursor_encoders[self._robot]
        return [self._observed[:, -1:], encoder(self._states[:, -1], self._starts, cursors, self._hides_state)]

    def _lay_out(self, name: str, length: int, first: int, parts: list[Floats]) -> np.ndarray:
        """Zeros for `length` positions, with the parts side by side in this robot's columns, from position `first`."""
        columns = self._processor.columns[name]
        features = np.zeros((len(self.ids), length, columns[-1]), np.float32)
        rows, column = features[:, first : first + parts[-1].shape[1]], columns[self._robot]
        rows[..., 0] = 1
        for part in parts:
            rows[..., column : column + part.shape[-1]] = part
            column += part.shape[-1]
        return features


@dataclass(frozen=True)
class _PolicyRecord:
    """The schema of what `Processor.write` returns."""

    settings: PolicySettings
    robots: tuple[Robot, ...]
    statistics: tuple[Statistics, ...]
    codec: str
    tasks: TokenizerRecord | None
    task_texts: tuple[str, ...] | None = None
    untold_task: str | None = None
    vision: Vision | None = None


def _is_consistent(robot: Robot, statistics: Statistics, coder: Coder) -> bool:
    """Whether each state column that a stored robot names exists, and each of its lists has the right length."""
    settings, states = robot.settings, range(robot.state_width)
    count = robot.state_width + len(settings.angles) + len(settings.offsets)
    widths = (statistics.readings, count), (statistics.changes, count), (statistics.points, len(coder.geometry.origin))
    return (
        settings.name is not None
        and all(len(normalizer.centers) == len(normalizer.gains) == width for normalizer, width in widths)
        and all(normalizer.clips is None or len(normalizer.clips) == width for normalizer, width in widths)
        and (statistics.envelope is None or statistics.envelope.fits(robot, coder.horizon))
        and (robot.action_names is None or len(robot.action_names) == robot.space.width)
        and (robot.state_names is None or len(robot.state_names) == robot.state_width)
        and all(column in states for columns in (settings.angles, *settings.offsets) for column in columns)
        and all(column == -1 or column in states for column in (*settings.anchor, *robot.matching))
        and len(robot.matching) == len(statistics.max_step) == robot.space.width
        and len(settings.anchor) in (0, robot.space.width * robot.space.needs_state)
        and 0 < statistics.max_tokens <= 64 * coder.horizon * coder.arms.columns.size
    )
