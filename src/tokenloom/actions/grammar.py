"""Which tokens may come next: as masks for a batch, and as a logits processor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenloom.actions import parse
from tokenloom.actions.coder import Coder
from tokenloom.actions.geometry import State, offsets_of
from tokenloom.actions.inputs import as_array, as_ids
from tokenloom.core.errors import require, require_integer

_UNLIMITED = 1 << 40


class Grammar:
    """Follows a batch of chunks, token by token. Whatever is sampled under its masks decodes."""

    def __init__(self, coder: Coder, rules: parse.Rules, state: State, frames: int, max_tokens: int | None) -> None:
        self._coder, self._rules, self._cursors = coder, rules, coder.cursors(state)
        self._frames = int(coder.geometry.coded(offsets_of([frames]))[1])
        count, fewest = len(self._cursors), parse.fewest_tokens(coder.arms, self._cursors[0], self._frames)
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
        return self._coder.known(self._cursors) == self._frames

    def mask(self) -> NDArray[np.bool_]:
        """(batch, vocab_size): True where an id may come next. A row that is done allows id 0 alone."""
        return parse.mask(self._rules, self._coder.arms, self._cursors, self._frames, self._budgets)

    def advance(self, tokens: ArrayLike) -> None:
        """Take an id for each row. Those of rows that are done are ignored."""
        ids, active = as_ids(tokens), ~self.done
        require(len(ids) == len(active), f"advance takes one id for each of the {len(active)} rows, not {len(ids)}.")
        rows, cursors = np.flatnonzero(active), self._cursors.copy()
        taken = offsets_of(active.astype(np.int64))
        place = parse.read(self._rules, self._coder.arms, cursors, ids[rows], taken, self._cells, self._offsets)
        if place >= 0:
            raise self._coder.misfit(rows[place], len(self.tokens[rows[place]]), ids[rows[place]], False)
        self._cursors, self._budgets = cursors, self._budgets - active
        for row, token in zip(rows.tolist(), ids[rows].tolist(), strict=True):
            self.tokens[row].append(token)

    def _follow(self, ids: np.ndarray) -> NDArray[np.bool_]:
        """Read (batch, time) ids up to each chunk's end. Returns which rows fit all the way."""
        sound = np.ones(len(ids), bool)
        for row, cursor in enumerate(self._cursors):
            own = self._rules, self._coder.arms, cursor[None], ids[row], offsets_of([ids.shape[1]])
            place = parse.read(*own, self._cells, self._offsets)
            self.tokens[row] = ids[row, : place if place >= 0 else None].tolist()
            sound[row] = place < 0
        self._budgets -= ids.shape[1]
        return sound


@dataclass(frozen=True)
class LogitsProcessor:
    """Holds transformers' `generate` to the grammar, and ends each sequence when its chunk is complete.

    It keeps no state, so it also serves beam search, and any number of calls.
    """

    _grammar: Callable[[int], Grammar]
    _offset: int
    _prompt_length: int
    _eos_token_id: int

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        grammar = self._grammar(len(input_ids))
        # Beam search fills its spare beams with forbidden ids. Such a row is given the end, as a finished one is.
        ended = ~grammar._follow(self._written(input_ids)) | grammar.done
        own, allowed = grammar.mask(), np.zeros(tuple(scores.shape), bool)
        stop = self._offset + own.shape[1]
        require(stop <= scores.shape[1], f"The codec's ids end at {stop}, but the model has only {scores.shape[1]}.")
        allowed[:, self._offset : stop] = own & ~ended[:, None]
        allowed[ended, self._eos_token_id] = True
        if isinstance(scores, np.ndarray):
            return np.where(allowed, scores, -np.inf)
        return scores.masked_fill(scores.new_tensor(allowed) == 0, -np.inf)

    def chunks(self, sequences: Any) -> list[list[int]]:
        """The codec's ids in what `generate` returned: without the prompt, the offset, the end and any padding."""
        grammar = self._grammar(len(sequences))
        grammar._follow(self._written(sequences))
        require(grammar.done.all(), f"Sequence {grammar.done.argmin()} is not a whole chunk. Raise max_new_tokens.")
        return grammar.tokens

    def _written(self, sequences: Any) -> np.ndarray:
        return as_array(sequences, "The ids")[:, self._prompt_length :].astype(np.int64) - self._offset
