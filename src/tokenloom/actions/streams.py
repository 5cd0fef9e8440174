"""Encoding and decoding an episode as it happens: chunk after chunk, and token after token."""

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.actions import parse
from tokenloom.actions.coder import Coder
from tokenloom.actions.geometry import State, offsets_of
from tokenloom.actions.inputs import as_chunk, as_ids
from tokenloom.actions.motion import Floats
from tokenloom.core.errors import require


class StreamEncoder:
    """Encodes the chunks of one episode. It carries its residual, so the bound holds over all of them."""

    def __init__(self, coder: Coder, state: State) -> None:
        self._coder, self._state, self._true = coder, state, state.points.copy()

    def encode(self, chunk: ArrayLike) -> list[int]:
        """The ids of the next chunk, of any length. A chunk that is refused leaves the stream as it was."""
        rows = as_chunk(chunk, self._coder.space.width, "The chunk").astype(np.float64)
        true, state = self._true.copy(), self._state.copy()
        ids, _ = self._coder.encode(rows, offsets_of([len(rows)]), true, state)
        self._true, self._state = true, state
        return ids.tolist()


class StreamDecoder:
    """Decodes the chunks of one episode, and gives each frame as soon as it is known."""

    def __init__(self, coder: Coder, state: State, frames: int | None) -> None:
        self._coder, self._end, self._given = coder, state, 0
        self._begin(frames)

    @property
    def done(self) -> bool:
        """Whether the chunk is complete."""
        return self._given == self._offsets[1]

    def push(self, token: int) -> Floats:
        """The frames (count, D) that this token completes: often none. A token that does not fit raises."""
        coder, geometry, (token,) = self._coder, self._coder.geometry, as_ids([token])
        if not parse.take(coder.rules, coder.arms, self._cursor, token, self._cells):
            raise coder.misfit(0, self._taken, token, self.done)
        self._taken += 1
        first, self._given = self._given, int(coder.known(self._cursor) * self._offsets[1] // len(self._cells))
        if first == self._given:
            return np.empty((0, coder.space.width))
        self._end = self._start.copy()
        path = geometry.replay(self._cells, self._offsets, self._end)
        before = path[first - 1 : first] if first else self._start.points
        new = path[first : self._given]
        return geometry.actions(new, offsets_of([len(new)]), before, coder.space.width)

    def next_chunk(self, frames: int | None = None) -> None:
        """Go on from the end of a complete chunk, as a `StreamEncoder` does."""
        require(self.done, f"The chunk is not complete: {self._given} of its {self._offsets[1]} frames are known.")
        self._begin(frames)

    def _begin(self, frames: int | None) -> None:
        geometry = self._coder.geometry
        self._offsets = offsets_of([self._coder.frames(frames)])
        self._start, self._cursor = self._end, self._coder.cursors(self._end)[0]
        self._cells = np.zeros((geometry.coded(self._offsets)[1], len(geometry.grid)), np.int64)
        self._given = self._taken = 0
