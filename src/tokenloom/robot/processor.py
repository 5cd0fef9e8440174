"""A policy's counterpart of a tokenizer: tasks and observations to a model's inputs, and its ids to actions.

A sequence is the task's text, a marker for each observation, and the chunk's tokens. Ids are the
codec's, then a marker for each robot, then the text's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.actions import storage
from tokenloom.actions.codec import ActionCodec
from tokenloom.actions.motion import Floats
from tokenloom.actions.profile import MAX_CHUNK_CELLS
from tokenloom.core.errors import DamagedError, InputError, malformed, require
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.robot.config import PolicyConfig
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.features import Features, Statistics
from tokenloom.text.files import read_tokenizer, write_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer


@dataclass(frozen=True)
class Processor:
    settings: PolicyConfig
    codec: ActionCodec
    robots: tuple[Robot, ...]
    statistics: tuple[Statistics, ...]
    tasks: JsonTokenizer | None  # None if all episodes had the same task, which then says nothing.

    @classmethod
    def read(cls, folder: Path, about: dict[str, Any]) -> "Processor":
        with malformed(f"The policy in {folder}"):
            processor = cls._read(folder, about)
            if not processor._is_sound():
                raise DamagedError(f"The policy in {folder} is damaged: its robots, statistics and codec disagree.")
            return processor

    def _is_sound(self) -> bool:
        horizon = self.codec.horizon
        same = (self.settings.horizon, self.codec.rate) == (horizon, None)
        return bool(self.robots) and same and horizon <= MAX_CHUNK_CELLS and all(f.is_sound() for f in self.features)

    @classmethod
    def _read(cls, folder: Path, about: dict[str, Any]) -> "Processor":
        codec = ActionCodec.load(folder)
        require(
            codec.fingerprint == about["codec"],
            f"The codec in {folder} is not the one that this policy was trained with: its ids would mean other motion.",
        )
        robots = tuple(from_dict(Robot, each) for each in about["robots"])
        statistics = tuple(from_dict(Statistics, each) for each in about["statistics"])
        tasks = read_tokenizer(folder, about["tasks"])
        return cls(from_dict(PolicyConfig, about["settings"]), codec, robots, statistics, tasks)

    def write(self, folder: Path) -> dict[str, Any]:
        """Write the codec and the tasks' tokenizer. Returns what `read` needs beside them."""
        storage.write(folder, self.codec._contents, None)
        about = {name: to_dict(getattr(self, name)) for name in ("settings", "robots", "statistics")}
        return about | {"codec": self.codec.fingerprint, "tasks": write_tokenizer(folder, self.tasks)}

    @cached_property
    def features(self) -> list[Features]:
        pairs = zip(self.robots, self.statistics, strict=True)
        return [Features(r, statistics, self.codec._coder(r.space, r.settings.fps)) for r, statistics in pairs]

    @property
    def vocab_size(self) -> int:
        return self.codec.vocab_size + len(self.robots) + (self.tasks.vocab_size if self.tasks else 0)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the model's `observations` and `cursors`. Column 0 says whether a position has any."""
        return self._columns[0][-1].stop, self._columns[1][-1].stop

    @property
    def shape(self) -> tuple[np.ndarray, bool, tuple[int, int]]:
        """What a `PolicyNetwork` is built from, beside its trunk."""
        return self.codec.token_features(), bool(self.settings.motion_embeddings), self.widths

    def prefix(self, robot: int, task: str | None, history: int) -> list[int]:
        """The ids before a chunk's."""
        first = self.codec.vocab_size + len(self.robots)
        if self.tasks and task is None:
            raise InputError('This policy has learned several tasks. Name one: reset(task="..."), or --task.')
        text = [first + token for token in self.tasks.encode(task)] if self.tasks and task else []
        return text + [self.codec.vocab_size + robot] * history

    def observations(self, robot: int, seen: Floats) -> np.ndarray:
        """Rows of `Features.observe`, as the model takes them. Each robot has columns of its own."""
        return self._place(0, robot, [seen])

    def cursors(self, robot: int, present: Floats, cursors: Floats) -> np.ndarray:
        """Rows of `Features.cursor`, each beside the present observation."""
        return self._place(1, robot, [present, cursors])

    def _place(self, kind: int, robot: int, parts: Sequence[Floats]) -> np.ndarray:
        rows = np.zeros((*parts[-1].shape[:-1], self.widths[kind]), np.float32)
        rows[..., 0], column = 1, self._columns[kind][robot].start
        for part in parts:
            rows[..., column : column + part.shape[-1]] = part
            column += part.shape[-1]
        return rows

    @cached_property
    def _columns(self) -> list[list[slice]]:
        observed = np.array([each.observation_width for each in self.features])
        both = observed, observed + [each.cursor_width for each in self.features]
        return [[slice(int(stop - n), int(stop)) for n, stop in zip(w, 1 + w.cumsum(), strict=True)] for w in both]
