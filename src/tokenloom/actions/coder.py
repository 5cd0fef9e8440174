"""One action space at one frame rate, bound to a vocabulary. All encoding and decoding goes through here."""

import math
from typing import Any

import numpy as np

from tokenloom.actions import cover, motion, parse
from tokenloom.actions.geometry import BadValue, Geometry, State
from tokenloom.actions.inputs import as_array, as_context, located, start
from tokenloom.actions.motion import Floats, Integers
from tokenloom.actions.space import ActionSpace, arms_of
from tokenloom.actions.vocabulary import Vocabulary
from tokenloom.core.errors import InputError, require, require_integer

MAX_FRAMES = 1 << 24


class Coder:
    def __init__(
        self, vocabulary: Vocabulary, horizon: int, space: ActionSpace, fps: float | None, rate: float | None
    ) -> None:
        self.vocabulary, self.horizon, self.space = vocabulary, horizon, space
        self.geometry = Geometry(space.components, fps, rate)
        self.arms = vocabulary.deal(arms_of(space), self.geometry)
        self.rules = self.rules_within(None, horizon)

    def frames(self, frames: int | None) -> int:
        if frames is None:
            return self.horizon
        require_integer("frames", frames)
        require(frames <= MAX_FRAMES, f"A chunk may have at most {MAX_FRAMES:,} frames.")
        return int(frames)

    def start(self, count: int, current_state: Any, previous_first_order: Any) -> State:
        return start(self.geometry, count, as_context(self.space, count, current_state, previous_first_order))

    def at_origin(self, count: int, previous_first_order: Any) -> State:
        """For the grammar, to which it is all the same where a chunk starts."""
        anywhere = self.geometry.from_points(self.geometry.origin[None], self.space.width)[0]
        return self.start(count, anywhere if self.space.needs_state else None, previous_first_order)

    def encode(self, rows: Floats, offsets: Integers, starts: Floats, state: State) -> tuple[Integers, Integers]:
        """Ids and their offsets. `starts`, the true points, and the decoder's `state` move to the end of each chunk."""
        try:
            path = self.geometry.path(rows, offsets, starts)
            cells = self.geometry.quantize(path, offsets, state)
        except BadValue as error:
            raise located(error, offsets) from None
        starts[:] = path[offsets[1:] - 1]
        # A shorter chunk gets no overhang, which would pass for motion if it were decoded without `frames`.
        exact = offsets[1:] - offsets[:-1] < self.horizon
        return cover.encode(self.vocabulary.trie, self.arms, cells, self.geometry.coded(offsets), exact)

    def decode(self, ids: Integers, id_offsets: Integers, offsets: Integers, state: State) -> Floats:
        coded, cursors, starts = self.geometry.coded(offsets), self.cursors(state), state.points.copy()
        frames = coded[1:] - coded[:-1]
        # Before any memory is taken for them.
        short = (id_offsets[1:] - id_offsets[:-1]) * self.arms.spans.max() < frames
        if not short.any():
            cells = np.zeros((coded[-1], len(self.geometry.grid)), np.int64)
            place = parse.read(self.rules, self.arms, cursors, ids, id_offsets, cells, coded)
            if place >= 0:
                chunk = int(np.searchsorted(id_offsets, place, side="right")) - 1
                raise self.misfit(
                    chunk, place - id_offsets[chunk], ids[place], self.known(cursors)[chunk] == frames[chunk]
                )
            short = self.known(cursors) < frames
        if short.any():
            chunk = int(short.argmax())
            raise InputError(
                f"Chunk {chunk}: the tokens end before its {offsets[chunk + 1] - offsets[chunk]} frames do. "
                "They are cut short, or the chunk is shorter and needs `frames`."
            )
        return self.geometry.actions(self.geometry.replay(cells, offsets, state), offsets, starts, self.space.width)

    def misfit(self, chunk: int, place: int, token: int, finished: bool) -> InputError:
        why = "comes after the end of the chunk. A longer chunk needs `frames`" if finished else "cannot come there"
        return InputError(f"Chunk {chunk}: token {place}, the id {token}, {why}.")

    def cursors(self, state: State) -> Integers:
        """A cursor at the start of each chunk. `parse.py` describes them."""
        arms, dims = self.arms.columns.shape
        cursors = np.zeros((len(state.steps), arms, parse.STEPS + 2 * dims), np.int64)
        if self.space.needs_previous:
            steps = state.steps[:, self.arms.columns] * self.rules.bounds[..., parse.CARRY]
            cursors[..., parse.STEPS : parse.STEPS + dims] = steps
        return cursors

    def known(self, cursors: Integers) -> Integers:
        """How many frames of the codec each cursor has passed, on every arm."""
        return (cursors[..., parse.POSITION] // self.arms.dims).min(axis=-1)

    def rules_within(self, max_step: Any, frames: int) -> parse.Rules:
        """The rules under which no step of a chunk is larger than `max_step`."""
        limits = np.floor(self._in_cells(max_step, frames) + 1e-9).astype(np.int64)
        bounds = np.zeros((len(limits) + 1, 3), np.int64)  # The last row is for unused dimensions.
        for c in self.space.components:
            own, limit = bounds[self.geometry.cells[c.name]], limits[self.geometry.cells[c.name]]
            own[:, parse.LOW], own[:, parse.HIGH] = (0, len(c.levels)) if c.levels else (-limit, limit)
            own[:, parse.CARRY] = c.order == 2
        return parse.Rules(*self.vocabulary.tables, bounds[self.arms.columns])

    def most_tokens(self, frames: int, max_step: Any) -> int:
        """Every cell on its own, and as an escape if it can be too large for a token."""
        sizes, steps = np.zeros(len(self.geometry.grid) + 1), self._in_cells(max_step, frames)
        for c in self.space.components:  # Rounding adds up to a cell, and a turn may be about one axis.
            own = self.geometry.cells[c.name]
            step = np.minimum(steps[own] * (math.sqrt(3) if c.format else 1) + 2, motion.MAX_STEP)
            sizes[own] = len(c.levels) or step * c.order
        profiles, count = {profile.name: profile for profile in self.vocabulary.profiles}, 0
        for arm, columns in zip(arms_of(self.space), self.arms.columns, strict=True):
            profile = profiles[arm.profile]
            for size in sizes[columns[: profile.dims]].astype(np.int64).tolist():
                count += 1 if size <= profile.radius else len(f"{size:x}") + 1
        return count * int(self.geometry.coded(np.array([0, frames]))[1])

    def _in_cells(self, max_step: Any, frames: int) -> Floats:
        steps = as_array(np.inf if max_step is None else max_step, "max_step")
        sound = steps.shape in ((), (self.space.width,)) and (steps >= 0).all()
        require(sound, f"max_step must be 0 or more: one number, or one for each of the {self.space.width} columns.")
        steps, sizes = np.broadcast_to(steps, self.space.width), np.empty(len(self.geometry.grid))
        for c in self.space.components:
            own = steps[list(c.columns)]
            sizes[self.geometry.cells[c.name]] = own.min() / math.sqrt(3) if c.kind == "rotation" else own
        speedup = frames / self.geometry.coded(np.array([0, frames]))[1]  # The chunk's own: it has whole frames.
        return np.minimum(sizes * speedup / self.geometry.grid, motion.MAX_STEP)
