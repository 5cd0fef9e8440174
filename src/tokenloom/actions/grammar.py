"""Constrained decoding of action tokens: logit masks for a batch, and a logits processor for transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenloom.actions.coder import Coder
from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.actions.inputs import as_array, as_ids
from tokenloom.actions.kernels import parse, ranges
from tokenloom.actions.kernels.motion import Integers
from tokenloom.core.errors import require, require_integer

_UNLIMITED = 1 << 40


class Grammar:
    """Constrained decoding for a batch of action chunks. Any tokens that are sampled under its masks will decode."""

    def __init__(
        self, coder: Coder, rules: parse.Rules, cursors: Integers, frames: int, max_tokens: int | None
    ) -> None:
        """`cursors` is advanced in place, so that the caller can show the parser's state to a model."""
        self._coder, self._rules, self._cursors = coder, rules, cursors
        self._frames = coder.geometry.codec_frames(frames)
        count = len(cursors)
        fewest = parse.fewest_tokens(coder.arms, cursors[0], self._frames)
        if max_tokens is not None:
            require_integer(f"For {frames} frames, max_tokens", max_tokens, fewest)
        self._budgets = np.full(count, min(max_tokens or _UNLIMITED, _UNLIMITED))
        self._cells = np.zeros((count * self._frames, len(coder.geometry.grid)), np.int64)
        self._offsets = np.arange(count + 1) * self._frames
        self.tokens: list[list[int]] = [[] for _ in range(count)]
        """Each row's ids so far, ready for `decode` once it is done."""

    @property
    def done(self) -> NDArray[np.bool_]:
        """(batch,): which chunks are complete."""
        return self._coder.frames_done(self._cursors) == self._frames

    def mask(self) -> NDArray[np.bool_]:
        """(batch, vocab_size): True where an id may come next. A row that is done allows id 0 alone."""
        return parse.mask(self._rules, self._coder.arms, self._cursors, self._frames, self._budgets)

    def advance(self, tokens: ArrayLike) -> None:
        """Append one id to each row. The ids given for rows that are done are ignored."""
        ids, active = as_ids(tokens), ~self.done
        require(len(ids) == len(active), f"advance takes one id for each of the {len(active)} rows, not {len(ids)}.")
        rows, cursors = np.flatnonzero(active), self._cursors.copy()  # A refused id must leave them unchanged.
        taken = offsets_of(active.astype(np.int64))
        place = parse.read(self._rules, self._coder.arms, cursors, ids[rows], taken, self._cells, self._offsets)
        if place >= 0:
            raise self._coder.invalid_token(rows[place], len(self.tokens[rows[place]]), ids[rows[place]], False)
        self._cursors[:], self._budgets = cursors, self._budgets - active
        for row, token in zip(rows.tolist(), ids[rows].tolist(), strict=True):
            self.tokens[row].append(token)

    def _follow(self, ids: np.ndarray) -> NDArray[np.bool_]:
        """Parse (batch, time) ids up to each chunk's end. Returns which rows were valid all the way."""
        valid = np.ones(len(ids), bool)
        arms, id_offsets = self._coder.arms, offsets_of([ids.shape[1]])
        for row, cursor in enumerate(self._cursors):
            place = parse.read(self._rules, arms, cursor[None], ids[row], id_offsets, self._cells, self._offsets)
            self.tokens[row] = ids[row, : place if place >= 0 else None].tolist()
            valid[row] = place < 0
        self._budgets -= ids.shape[1]
        return valid


class RangeGrammar(Grammar):
    """The grammar of one first-order arm, whose masks also keep each frame within `limits`: see `kernels/ranges.py`."""

    def __init__(self, coder: Coder, count: int, limits: Integers, max_tokens: int | None) -> None:
        cursors = coder.cursors(coder.initial_state(count, coder.geometry.zero_action, None))
        super().__init__(coder, coder.rules, cursors, len(limits), max_tokens)
        self._limits = limits

    def mask(self) -> NDArray[np.bool_]:
        allowed = super().mask()
        ranges.narrow_mask(self._rules, self._cursors, self._limits, allowed)
        return allowed


@dataclass(frozen=True)
class LogitsProcessor:
    """Constrains transformers' `generate` to the grammar, and ends each sequence when its chunk is complete.

    It keeps no state, so it also works with beam search, and for any number of calls.
    """

    _grammar: Callable[[int], Grammar]
    _offset: int
    _prompt_length: int
    _eos_token_id: int
    _direction: int = 1  # With -1, the model's ids count down from the offset.

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        grammar = self._grammar(len(input_ids))
        # Beam search fills its spare beams with forbidden ids. Such a row is ended, like a finished one.
        ended = ~grammar._follow(self._generated(input_ids)) | grammar.done
        mask, allowed = grammar.mask(), np.zeros(tuple(scores.shape), bool)
        ids = self._offset + self._direction * np.arange(mask.shape[1])
        stop = ids.max() + 1
        require(stop <= scores.shape[1], f"The codec's ids end at {stop}, but the model has only {scores.shape[1]}.")
        require(self._eos_token_id < scores.shape[1], f"eos_token_id is not among the model's {scores.shape[1]} ids.")
        allowed[:, ids] = mask & ~ended[:, None]
        allowed[ended, self._eos_token_id] = True
        if isinstance(scores, np.ndarray):
            return np.where(allowed, scores, -np.inf)
        return scores.masked_fill(scores.new_tensor(allowed) == 0, -np.inf)

    def chunks(self, sequences: Any) -> list[list[int]]:
        """The codec's ids in what `generate` returned: without the prompt, the offset, the end and any padding."""
        grammar = self._grammar(len(sequences))
        grammar._follow(self._generated(sequences))
        require(grammar.done.all(), f"Sequence {grammar.done.argmin()} is not a whole chunk. Raise max_new_tokens.")
        return grammar.tokens

    def _generated(self, sequences: Any) -> np.ndarray:
        """The ids after the prompt, shifted from the model's vocabulary to the codec's."""
        generated = as_array(sequences, "The ids")[:, self._prompt_length :].astype(np.int64)
        return self._direction * (generated - self._offset)


class MappedLogitsProcessor(LogitsProcessor):
    """The processor of a tokenizer that decodes the model's own ids."""

    def chunks(self, sequences: Any) -> list[list[int]]:
        """The action tokens in what `generate` returned: without the prompt, the end and any padding."""
        return [[self._offset + self._direction * token for token in row] for row in super().chunks(sequences)]
