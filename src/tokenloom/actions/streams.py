"""Streaming: encoding an episode chunk by chunk, and decoding it token by token."""

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.actions.coder import Coder
from tokenloom.actions.geometry.paths import CodecState, offsets_of
from tokenloom.actions.inputs import as_chunk, as_ids
from tokenloom.actions.kernels import parse
from tokenloom.actions.kernels.motion import Floats
from tokenloom.actions.smoothing import StreamSmoother
from tokenloom.core.errors import require


class StreamEncoder:
    """Encodes the chunks of one episode. It carries its quantization error forward, so the bound holds throughout."""

    def __init__(self, coder: Coder, state: CodecState) -> None:
        self._coder = coder
        self._state = state
        self._true_point = state.points.copy()

    def encode(self, chunk: ArrayLike) -> list[int]:
        """The ids of the next chunk, of any length. A chunk that is refused leaves the stream as it was."""
        rows = as_chunk(chunk, self._coder.space.width, "The chunk").astype(np.float64)
        true_point, state = self._true_point.copy(), self._state.copy()
        ids, _ = self._coder.encode(rows, offsets_of([len(rows)]), true_point, state)
        self._true_point, self._state = true_point, state
        return ids.tolist()


class StreamDecoder:
    """Decodes the chunks of one episode, and gives each frame as soon as it is known.

    With `smooth`, it holds back the last three frames as look-ahead, also between chunks, until `flush` is called.
    """

    def __init__(self, coder: Coder, state: CodecState, frames: int | None, smooth: bool = False) -> None:
        self._coder, self._end, self._frames_out = coder, state, 0
        self._smoother = StreamSmoother(coder.geometry, state.points) if smooth else None
        self._begin(frames)

    @property
    def done(self) -> bool:
        """Whether the chunk is complete."""
        return self._frames_out == self._offsets[1]

    def push(self, token: int) -> Floats:
        """The frames (count, D) that this token completes: often none. A token that does not fit raises."""
        coder, geometry = self._coder, self._coder.geometry
        (token,) = as_ids([token])
        if not parse.take(coder.rules, coder.arms, self._cursor, token, self._cells):
            raise coder.invalid_token(0, self._tokens_in, token, self.done)
        self._tokens_in += 1
        first = self._frames_out
        self._frames_out = int(coder.frames_done(self._cursor) * self._offsets[1] // len(self._cells))
        if first == self._frames_out:
            return np.empty((0, coder.space.width))
        # Decoding the whole chunk again is cheap, and gives the very bits that `ActionCodec.decode` does.
        self._end = self._start.copy()
        path = geometry.dequantize(self._cells, self._offsets, self._end)
        new = path[first : self._frames_out]
        if self._smoother:
            return self._actions(self._smoother.push(new))
        before = path[first - 1 : first] if first else self._start.points
        return geometry.actions(new, offsets_of([len(new)]), before)

    def flush(self) -> Floats:
        """The frames (count, D) that smoothing holds back. They end on the plain path, and the stream may go on."""
        if not self._smoother:
            return np.empty((0, self._coder.space.width))
        return self._actions(self._smoother.push(self._end.points[:0], end=True))

    def next_chunk(self, frames: int | None = None) -> None:
        """Begin the next chunk where the complete one ended, as a `StreamEncoder` does."""
        require(self.done, f"The chunk is not complete: {self._frames_out} of {self._offsets[1]} frames are known.")
        self._begin(frames)

    def _actions(self, points: Floats) -> Floats:
        """The actions that lead from the first of the points through the others."""
        if len(points) == 1:
            return np.empty((0, self._coder.space.width))
        return self._coder.geometry.actions(points[1:], offsets_of([len(points) - 1]), points[:1])

    def _begin(self, frames: int | None) -> None:
        geometry = self._coder.geometry
        self._offsets = offsets_of([self._coder.frames(frames)])
        self._start, self._cursor = self._end, self._coder.cursors(self._end)[0]
        self._cells = np.zeros((geometry.codec_offsets(self._offsets)[1], len(geometry.grid)), np.int64)
        self._frames_out = self._tokens_in = 0
