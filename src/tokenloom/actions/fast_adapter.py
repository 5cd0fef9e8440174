"""The action codec with the interface of the FAST tokenizer, for training a vision-language-action model (VLA).

The codec encodes steps from a known state. Here every chunk starts from one fixed origin instead, so its first frame
is a jump from there, and the ids alone say where the chunk is.
"""

import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.actions.codec import ActionCodec, Given
from tokenloom.actions.coder import CodecSpec, Coder
from tokenloom.actions.fit.api import fit_codec
from tokenloom.actions.fit.episodes import checked_episodes
from tokenloom.actions.geometry.paths import Geometry, offsets_of
from tokenloom.actions.grammar import LogitsProcessor, MappedLogitsProcessor, RangeGrammar
from tokenloom.actions.inputs import as_array, as_held_chunks, as_ids, as_max_step, depth, lengths_of_mask, require_bool
from tokenloom.actions.kernels import ranges
from tokenloom.actions.kernels.motion import MAX_STEP, Floats, Integers
from tokenloom.actions.space import MAX_COLUMNS, ActionSpace
from tokenloom.actions.storage import read_codec
from tokenloom.core.errors import DamagedError, InputError, require, require_integer
from tokenloom.core.settings import to_dict
from tokenloom.storage import hub
from tokenloom.storage.records import parse_record, read_record, write_record

VERSION = 1
KIND, RECORD = "chunk-tokenizer", "chunk-tokenizer.json"


@dataclass(frozen=True)
class _Column:
    """What the fitted data had in one action dimension. The integers are grid units, counted from the origin."""

    origin: float
    low: float
    high: float
    first_low: int  # The range of the chunks' first frames.
    first_high: int
    step: int  # The largest step between two frames of a chunk.


@dataclass(frozen=True)
class _Layout:
    """All that the tokenizer adds to its codec. It is the schema of chunk-tokenizer.json."""

    codec: str  # The codec's fingerprint.
    columns: tuple[_Column, ...]
    padded_dim: int
    offset: int = 0
    descending: bool = False


class ChunkTokenizer:
    """An action tokenizer to use in place of FAST: normalized chunks to ids and back, within a guaranteed error bound.

    It is made by `fit` or `from_pretrained`, and is immutable. Actions may be arrays, tensors or lists. Their
    `lengths`, or a `mask` that is True for real frames, mark padded frames, which are encoded as the last real one.
    """

    def __init__(self, spec: CodecSpec, layout: _Layout) -> None:
        self._spec, self._layout = spec, layout
        self._codec, self._coder = ActionCodec(spec), Coder(spec, None, None)
        self._origin, self._low, self._high = np.array([(c.origin, c.low, c.high) for c in layout.columns]).T
        self._direction = -1 if layout.descending else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (replace(self._spec), self._layout)  # A copy of the spec has no cached tables.

    @classmethod
    def fit(
        cls,
        action_data: Any,
        *,
        tolerance: float | Sequence[float] = 0.01,
        vocab_size: int = 1024,
        time_horizon: int | None = None,
        action_dim: int | None = None,
        lengths: Given = None,
        mask: Given = None,
    ) -> "ChunkTokenizer":
        """Fit to a list of chunks (T, D), or to a batch (B, T, D).

        `tolerance` is the largest error of a decoded value: one number, or one for each of `action_dim` dimensions.
        `time_horizon` defaults to the longest chunk, and `action_dim` leaves out the last dimensions that are all zero.
        """
        chunks = as_held_chunks(action_data, lengths, mask)
        rows = np.concatenate(chunks)
        offsets = offsets_of([len(chunk) for chunk in chunks])
        padded_dim = rows.shape[1]
        if action_dim is None:
            action_dim = int(np.flatnonzero(rows.any(axis=0)).max(initial=0)) + 1
        if time_horizon is None:
            time_horizon = max(map(len, chunks))
        for name, value in (("vocab_size", vocab_size), ("time_horizon", time_horizon), ("action_dim", action_dim)):
            require_integer(name, value)
        rows = _without_padding(rows, action_dim)
        space, origin = _aligned_grid(rows, offsets, tolerance)
        episodes = checked_episodes(np.split(rows, offsets[1:-1]), space, {"current_state": origin}, False)
        spec, _ = fit_codec(episodes, int(time_horizon), vocab_size)
        columns = _measure_columns(Coder(spec, None, None), rows, offsets, origin)
        return cls(spec, _Layout(spec.fingerprint, columns, padded_dim))

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str]) -> "ChunkTokenizer":
        """Open a folder that `save_pretrained` wrote, or a Hugging Face repository with those files."""
        folder = Path(path).expanduser()
        if not folder.exists():
            read_codec(os.fspath(path))  # This downloads the codec's files into the same folder as the record.
            folder = hub.fetch_file(os.fspath(path), RECORD).parent
        require((folder / RECORD).is_file(), f"{folder} holds no ChunkTokenizer: it has no {RECORD}.")
        layout = _read_layout(folder)
        spec, _ = read_codec(folder)
        if not _describes(layout, spec):
            raise DamagedError(f"{folder / RECORD} is damaged: it does not fit the codec beside it.")
        return cls(spec, layout)

    def save_pretrained(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write JSON and safetensors into a folder. Another tokenizer there is replaced only with `overwrite`."""
        folder = Path(path).expanduser()
        require(
            overwrite or not (folder / RECORD).exists() or _read_layout(folder) == self._layout,
            f"{folder} holds another tokenizer, whose ids mean other motion. Choose a new folder, or overwrite it.",
        )
        self._codec.save(folder, overwrite=overwrite)
        write_record(folder / RECORD, KIND, VERSION, to_dict(self._layout))

    def with_offset(self, offset: int, *, descending: bool = False) -> "ChunkTokenizer":
        """A copy that gives and takes a language model's ids: `offset + id`, or `offset - id` if `descending`."""
        require_bool("descending", descending)
        require_integer("offset", offset, self.vocab_size - 1 if descending else 0)
        return type(self)(self._spec, replace(self._layout, offset=int(offset), descending=bool(descending)))

    @property
    def vocab_size(self) -> int:
        return self._codec.vocab_size

    @property
    def time_horizon(self) -> int:
        """The number of frames that are decoded and sampled by default."""
        return self._codec.horizon

    @property
    def action_dim(self) -> int:
        """The number of dimensions that are encoded. Any after them are padding."""
        return len(self._layout.columns)

    @property
    def token_ids(self) -> range:
        """The ids that stand for actions, in the order of the codec's own."""
        return range(self._layout.offset, self._layout.offset + self._direction * self.vocab_size, self._direction)

    def __call__(self, action_chunk: Any, *, lengths: Given = None, mask: Given = None) -> list[list[int]]:
        """Tokenize a batch (B, T, D) to a list of ids for each chunk. One chunk (T, D) counts as a batch of one."""
        chunks = [_without_padding(chunk, self.action_dim) for chunk in as_held_chunks(action_chunk, lengths, mask)]
        ids = self.token_ids
        return [[ids[token] for token in row] for row in self._codec.encode(chunks, current_state=self._origin)]

    def decode(
        self, tokens: Any, *, time_horizon: int | None = None, action_dim: int | None = None, mask: Given = None
    ) -> Floats:
        """Detokenize rows of ids to a float64 array (B, time_horizon, action_dim). Malformed ids raise an error.

        A row ends before its first id that is no action token, such as EOS or padding, or where `mask` turns False.
        `action_dim` defaults to the width of the fitted chunks, with their padding.
        """
        frames = self._frames(time_horizon)
        width = self._layout.padded_dim if action_dim is None else action_dim
        require_integer("action_dim", width, self.action_dim)
        require(depth(tokens) == 2 and len(tokens), "The tokens must be a batch, with a row of ids for each chunk.")
        rows = [as_ids(row) for row in tokens]
        if mask is not None:
            lengths = lengths_of_mask(mask, [len(row) for row in rows])
            rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        actions = np.array([self._decode_row(number, row.tolist(), frames) for number, row in enumerate(rows)])
        # The ends of the fitted range lie on the grid, so this removes only float rounding.
        clipped = actions.clip(self._low, self._high)
        actions = np.where(np.abs(clipped - actions) < 1e-6 * self._coder.geometry.grid, clipped, actions)
        return np.pad(actions, ((0, 0), (0, 0), (0, width - self.action_dim)))

    def logits_processor(
        self,
        *,
        prompt_length: int,
        eos_token_id: int,
        time_horizon: int | None = None,
        max_tokens: int | None = None,
        max_step: Given = None,
        bounded: bool = True,
    ) -> LogitsProcessor:
        """Constrained decoding for transformers' `generate`: a whole chunk within `max_tokens`, and then EOS.

        `prompt_length` is the width of the padded prompts. If `bounded`, each dimension keeps to the fitted data's
        range, range of first frames, and largest step. `max_step` replaces the limit on steps after the first frame.
        """
        require_integer("prompt_length", prompt_length, 0)
        require_integer("eos_token_id", eos_token_id, 0)
        require_bool("bounded", bounded)
        require(int(eos_token_id) not in self.token_ids, "eos_token_id is an action token. Move them: with_offset.")
        limits = self._limits(self._frames(time_horizon), max_step, bounded)
        grammar = functools.partial(self._grammar, limits, max_tokens)  # Unlike a closure, this can be pickled.
        grammar(1)  # A budget that is too small is refused here, and not in the middle of `generate`.
        return MappedLogitsProcessor(grammar, self._layout.offset, prompt_length, eos_token_id, self._direction)

    def _frames(self, time_horizon: int | None) -> int:
        if time_horizon is not None:
            require_integer("time_horizon", time_horizon)
        return self._coder.frames(time_horizon)

    def _decode_row(self, number: int, row: list[int], frames: int) -> Floats:
        ids = self.token_ids
        own = [ids.index(token) for token in itertools.takewhile(ids.__contains__, row)]
        try:
            return self._codec.decode(own, current_state=self._origin, frames=frames)
        except InputError as error:
            end = f"the id {row[len(own)]}" if len(own) < len(row) else "its end"
            raise InputError(
                f"Row {number} has {len(own)} action tokens (ids {ids[0]} to {ids[-1]}) before {end}, and they are "
                f"not a chunk of {frames} frames. Leave out the prompt, check time_horizon, give a mask if the "
                "padding is an action token, and sample with logits_processor and enough max_new_tokens."
            ) from error

    def _limits(self, frames: int, max_step: Given, bounded: bool) -> Integers:
        """The limits of each frame and dimension, as `kernels/ranges.py` takes them."""
        grid, columns = self._coder.geometry.grid, self._layout.columns
        limits = np.full((frames, self.action_dim, 3), (-np.inf, np.inf, np.inf))
        if bounded:
            limits[0] = [(c.first_low, c.first_high, np.inf) for c in columns]
            limits[1:, :, ranges.LOWEST] = np.rint((self._low - self._origin) / grid)
            limits[1:, :, ranges.HIGHEST] = np.rint((self._high - self._origin) / grid)
            limits[1:, :, ranges.LARGEST_STEP] = [c.step for c in columns]
        if max_step is not None:
            limits[1:, :, ranges.LARGEST_STEP] = np.floor(as_max_step(max_step, len(grid)) / grid + 1e-9)
        return limits.clip(-MAX_STEP, MAX_STEP).astype(np.int64)

    def _grammar(self, limits: Integers, max_tokens: int | None, count: int) -> RangeGrammar:
        return RangeGrammar(self._coder, count, limits, max_tokens)


def _without_padding(rows: Floats, action_dim: int) -> Floats:
    require(rows.shape[1] >= action_dim, f"The actions have {rows.shape[1]} dimensions, and need {action_dim}.")
    if (used := np.flatnonzero(rows[:, action_dim:].any(axis=0))).size:
        raise InputError(f"Dimension {action_dim + used[0]} is padding, but is not zero. Fit with a larger action_dim.")
    return rows[:, :action_dim]


def _aligned_grid(rows: Floats, offsets: Integers, tolerance: Any) -> tuple[ActionSpace, Floats]:
    """The space and the origin of a grid that has a point at each end of each dimension's range.

    Rounding then never leaves the range, and a binary gripper decodes exactly. The origin is the point nearest the
    median first frame. A dimension whose range is less than a grid unit gets one point, in its middle.
    """
    width, low, high = rows.shape[1], rows.min(axis=0), rows.max(axis=0)
    tolerance = as_array(tolerance, "tolerance").tolist()
    coarsest = Geometry(ActionSpace.vector(width, tolerance=tolerance), None, None).grid
    units = (high - low) / coarsest
    shrink = np.where(units < 1, 1, units / np.ceil(units.clip(1)))
    grid = coarsest * shrink
    median = np.median(rows[offsets[:-1]], axis=0)
    origin = np.where(units < 1, (low + high) / 2, low + np.rint((median - low) / grid) * grid)
    return ActionSpace.vector(width, tolerance=(shrink * tolerance).tolist()), origin.clip(low, high)


def _measure_columns(coder: Coder, rows: Floats, offsets: Integers, origin: Floats) -> tuple[_Column, ...]:
    """The bounds are taken from the quantized chunks, so the ids of every fitted chunk keep to them."""
    state = coder.initial_state(len(offsets) - 1, origin, None)
    cells = coder.geometry.quantize(coder.geometry.path(rows, offsets, state.points.copy()), offsets, state)
    firsts = cells[offsets[:-1]]
    steps = np.abs(np.delete(cells, offsets[:-1], axis=0))
    first_range = firsts.min(axis=0, initial=0), firsts.max(axis=0, initial=0)
    fields = origin, rows.min(axis=0), rows.max(axis=0), *first_range, steps.max(axis=0, initial=0)
    return tuple(map(_Column, *(field.tolist() for field in fields)))


def _read_layout(folder: Path) -> _Layout:
    return parse_record(read_record(folder / RECORD, KIND, VERSION), _Layout, folder / RECORD)


def _describes(layout: _Layout, spec: CodecSpec) -> bool:
    """Whether a stored layout belongs to this codec. The kernel checks no array bounds, and assumes one plain arm."""
    space, width = spec.spaces[0].space, len(layout.columns)
    if layout.codec != spec.fingerprint or not 0 < width <= layout.padded_dim <= MAX_COLUMNS:
        return False
    plain = ActionSpace.vector(width, tolerance=1.0).components[0]
    single = len(spec.spaces) == 1 and [profile.dims for profile in spec.profiles] == [width] and not space.ignored
    return (
        single
        and [replace(component, tolerance=1.0) for component in space.components] == [plain]
        and (spec.vocabulary.size - 1) * layout.descending <= layout.offset
        and all(-np.inf < c.low <= c.origin <= c.high < np.inf for c in layout.columns)
        and all(-MAX_STEP <= c.first_low <= 0 <= c.first_high <= MAX_STEP for c in layout.columns)
        and all(0 <= c.step <= MAX_STEP for c in layout.columns)
    )
