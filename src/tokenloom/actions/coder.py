"""The codec's internal interface, on validated arrays. `ActionCodec` and the policies both work through it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokenloom.actions.geometry.paths import CodecState, Geometry, chunk_of
from tokenloom.actions.inputs import as_boundary, as_max_step
from tokenloom.actions.kernels import motion, parse, segment
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.smoothing import smoothed_chunks
from tokenloom.actions.space import ActionSpace, find_space
from tokenloom.actions.vocabulary import Profile, Vocabulary
from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.settings import to_dict

MAX_FRAMES = 1 << 24


@dataclass(frozen=True)
class FittedSpace:
    """A space that the codec was fitted on, with its frame rate if it had just one."""

    space: ActionSpace
    fps: float | None = None


@dataclass(frozen=True)
class CodecSpec:
    """All that decides what the token ids mean. It is what a saved codec holds, and what its fingerprint covers."""

    horizon: int
    spaces: tuple[FittedSpace, ...]
    profiles: tuple[Profile, ...]
    rate: float | None = None

    def __post_init__(self) -> None:
        require(0 < self.horizon <= MAX_FRAMES and self.spaces, "The horizon must be above 0.")
        require(self.rate is None or 0 < self.rate < np.inf, f"rate must be above 0, not {self.rate}.")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(to_dict(self))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.profiles)


class Coder:
    """A codec bound to one action space and one frame rate. Either may be None if the codec knows just one."""

    def __init__(self, spec: CodecSpec, space: ActionSpace | str | None, fps: float | None) -> None:
        rates = {fitted.space: fitted.fps for fitted in spec.spaces}
        self.vocabulary = spec.vocabulary
        self.horizon = spec.horizon
        self.space = find_space(list(rates), space)
        self.geometry = Geometry(self.space, fps or rates.get(self.space), spec.rate)
        self.arms = self.vocabulary.route(self.geometry)
        self.rules = self.rules_within(None, self.horizon)

    def frames(self, frames: int | None) -> int:
        """A caller's chunk length, validated. The default is the horizon."""
        if frames is None:
            return self.horizon
        require_integer("frames", frames)
        require(frames <= MAX_FRAMES, f"A chunk may have at most {MAX_FRAMES:,} frames.")
        return int(frames)

    def initial_state(self, count: int, current_state: Any, previous_first_order: Any) -> CodecState:
        """The decoder's state before each of `count` chunks, from a caller's arguments."""
        return self.geometry.initial_state(count, as_boundary(self.space, count, current_state, previous_first_order))

    def encode(self, rows: Floats, offsets: Integers, starts: Floats, state: CodecState) -> tuple[Integers, Integers]:
        """The ids of a ragged batch of chunks, and their offsets.

        `starts` holds the true point before each chunk, and `state` the decoder's. Both move to the chunk's end.
        """
        path = self.geometry.path(rows, offsets, starts)
        cells = self.geometry.quantize(path, offsets, state)
        starts[:] = path[offsets[1:] - 1]
        # In a short chunk the last token may not overhang: decoded without `frames`, that would pass for motion.
        exact = offsets[1:] - offsets[:-1] < self.horizon
        return segment.encode(self.vocabulary.trie, self.arms, cells, self.geometry.codec_offsets(offsets), exact)

    def decode(
        self, ids: Integers, id_offsets: Integers, offsets: Integers, state: CodecState, smooth: bool = False
    ) -> Floats:
        """The actions of a ragged batch of chunks. `state` moves to the end of each."""
        coded = self.geometry.codec_offsets(offsets)
        cursors = self.cursors(state)
        starts = state.points.copy()
        frames = coded[1:] - coded[:-1]
        # Too few tokens are refused before any memory is allocated for the frames.
        short = (id_offsets[1:] - id_offsets[:-1]) * self.arms.spans.max() < frames
        if not short.any():
            cells = np.zeros((coded[-1], len(self.geometry.grid)), np.int64)
            place = parse.read(self.rules, self.arms, cursors, ids, id_offsets, cells, coded)
            if place >= 0:
                chunk = chunk_of(id_offsets, place)
                finished = self.frames_done(cursors)[chunk] == frames[chunk]
                raise self.invalid_token(chunk, place - id_offsets[chunk], ids[place], finished)
            short = self.frames_done(cursors) < frames
        if short.any():
            chunk = int(short.argmax())
            raise InputError(
                f"Chunk {chunk}: the tokens end before its {offsets[chunk + 1] - offsets[chunk]} frames do. "
                "They are cut short, or the chunk is shorter and needs `frames`."
            )
        path = self.geometry.dequantize(cells, offsets, state)
        if smooth:
            path = smoothed_chunks(self.geometry, path, offsets, starts)
        return self.geometry.actions(path, offsets, starts)

    def invalid_token(self, chunk: int, place: int, token: int, finished: bool) -> InputError:
        why = "comes after the end of the chunk. A longer chunk needs `frames`" if finished else "cannot come there"
        return InputError(f"Chunk {chunk}: token {place}, the id {token}, {why}.")

    def cursors(self, state: CodecState) -> Integers:
        """The cursor at the start of each chunk. `kernels/parse.py` describes cursors."""
        arms, dims = self.arms.columns.shape
        cursors = np.zeros((len(state.steps), arms, parse.STEPS + 2 * dims), np.int64)
        if self.space.needs_previous:
            steps = state.steps[:, self.arms.columns] * self.rules.bounds[..., parse.CARRY]
            cursors[..., parse.STEPS : parse.STEPS + dims] = steps
        return cursors

    def frames_done(self, cursors: Integers) -> Integers:
        """The number of the codec's frames that each cursor has completed on every arm."""
        return (cursors[..., parse.POSITION] // self.arms.dims).min(axis=-1)

    def rules_within(self, max_step: Any, frames: int) -> parse.Rules:
        """The grammar's tables under which no step of a chunk is larger than `max_step`."""
        limits = np.floor(self._in_grid_units(max_step, frames) + 1e-9).astype(np.int64)
        bounds = np.zeros((len(limits) + 1, 3), np.int64)  # The last row is for unused dimensions.
        for c in self.space.components:
            own, limit = bounds[self.geometry.cells[c.name]], limits[self.geometry.cells[c.name]]
            own[:, parse.LOW], own[:, parse.HIGH] = (0, len(c.levels)) if c.levels else (-limit, limit)
            own[:, parse.CARRY] = c.order == 2
        return parse.Rules(*self.vocabulary.tables, bounds[self.arms.columns])

    def rules_within_limits(self, limits: Mapping[str, Sequence[int]]) -> parse.Rules:
        """The grammar's tables under which each profile keeps to its limits: grid units, for each dimension."""
        bounds = self.rules.bounds.copy()
        for own, root in zip(bounds, self.arms.roots, strict=True):
            profile = self.vocabulary.profiles[root]
            limit = np.where(profile.levels, motion.MAX_STEP, limits[profile.name])
            for side in (parse.LOW, parse.HIGH):
                own[: profile.dims, side] = own[: profile.dims, side].clip(-limit, limit)
        return self.rules._replace(bounds=bounds)

    def max_tokens(self, frames: int, max_step: Any) -> int:
        """An upper bound: each cell takes a token of its own, or an escape if it may be too large for a token."""
        sizes = np.zeros(len(self.geometry.grid) + 1)
        steps = self._in_grid_units(max_step, frames)
        for c in self.space.components:  # Rounding adds up to a cell, and a turn may be about one axis.
            own = self.geometry.cells[c.name]
            step = np.minimum(steps[own] * (math.sqrt(3) if c.format else 1) + 2, motion.MAX_STEP)
            sizes[own] = len(c.levels) or step * c.order
        count = 0
        for root, columns in zip(self.arms.roots, self.arms.columns, strict=True):
            profile = self.vocabulary.profiles[root]
            for size in sizes[columns[: profile.dims]].astype(np.int64).tolist():
                count += 1 if size <= profile.radius else len(f"{size:x}") + 1
        return count * self.geometry.codec_frames(frames)

    def _in_grid_units(self, max_step: Any, frames: int) -> Floats:
        """`max_step`, from physical units per frame of the data to grid units per frame of the codec."""
        steps = as_max_step(np.inf if max_step is None else max_step, self.space.width)
        sizes = np.empty(len(self.geometry.grid))
        for c in self.space.components:
            own = steps[list(c.columns)]
            sizes[self.geometry.cells[c.name]] = own.min() / math.sqrt(3) if c.kind == "rotation" else own
        speedup = frames / self.geometry.codec_frames(frames)  # This chunk's own ratio, as both lengths are whole.
        return np.minimum(sizes * speedup / self.geometry.grid, motion.MAX_STEP)
