"""Real-time chunking: a chunk that begins with actions which are already committed.

Where a free chunk would go another way, their tokens are forced, so the network goes on from them as from its
own. But to encode them alone would end a token where they end, and in training a token ends only where the motion
changes: a steady move would be taken for one that stops. So from their last frame on, the network chooses among the
tokens that agree with them, and those may reach past them (token healing). The earlier tokens join the prefill.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenloom.actions.coder import Coder
from tokenloom.actions.geometry.paths import CodecState, offsets_of
from tokenloom.actions.grammar import Grammar
from tokenloom.actions.inputs import as_array
from tokenloom.actions.kernels import parse, segment
from tokenloom.actions.kernels.motion import Floats, Integers, jit
from tokenloom.actions.kernels.segment import DIGITS, ESCAPE_TOKENS, MINUS, PLUS, Arms, next_arm
from tokenloom.core.errors import require
from tokenloom.robot.embodiment import Robot


def read_prefix(value: Any, robot: Robot, batch: int | None, horizon: int) -> Floats:
    """A caller's committed actions as (environments, K, D). K is 0 if there are none."""
    width, leading = robot.space.width, () if batch is None else (batch,)
    prefix = np.empty(0) if value is None else as_array(value, "The prefix").astype(np.float64)
    if not prefix.size:
        return np.empty((batch or 1, 0, width))
    fits = prefix.ndim == len(leading) + 2 and prefix.shape[:-2] == leading and prefix.shape[-1] == width
    wanted = ", ".join(map(str, (*leading, "frames", width)))
    require(fits, f"The prefix has the shape {prefix.shape}. To go with the state, it must be ({wanted}).")
    frames = prefix.shape[-2]
    require(frames < horizon, f"The prefix has {frames} frames, which leaves nothing of a chunk of {horizon} to plan.")
    require(np.isfinite(prefix).all(), "The prefix is not finite.")
    # A level that robot.low or robot.high has clipped, or that has passed through float32, is no level any more.
    commands = np.array([robot.with_levels(command, command) for command in prefix.reshape(-1, width)])
    robot.points(commands, "The prefix")  # This refuses a command that is not valid, such as a quaternion of zeros.
    return commands.reshape(-1, frames, width)


@dataclass(frozen=True)
class EncodedPrefix:
    cells: Integers  # (K, C)
    tokens: Integers  # The codec's tokens for the cells, before the first one that reaches into the last frame.


def encode_prefix(coder: Coder, start: CodecState, prefix: Floats) -> EncodedPrefix:
    """How a chunk from `start` begins, if its first actions are `prefix` (K, D)."""
    geometry, offsets = coder.geometry, offsets_of([len(prefix)])
    cells = geometry.quantize(geometry.path(prefix, offsets, start.points), offsets, start.copy())
    tokens, _ = segment.encode(coder.vocabulary.trie, coder.arms, cells, offsets, np.array([False]))
    after_each = parse.trace(coder.rules, coder.arms, coder.cursors(start)[0], tokens, len(prefix))[1:]
    is_earlier = (after_each[..., parse.POSITION] <= (len(prefix) - 1) * coder.arms.dims).all(axis=1)
    return EncodedPrefix(cells, tokens[: is_earlier.sum()])


def locate_prefix(commands: Floats, prefix: Floats, expected: int) -> int | None:
    """Where a prefix begins in the `commands` of the chunk that it was cut from, or None if it is no part of them.

    A robot that stands still repeats its commands, so the place that is nearest to the `expected` one is taken.
    """
    if not len(prefix) or not len(commands):
        return None
    padded = np.concatenate([commands, commands[-1:].repeat(len(prefix) - 1, axis=0)])  # LeRobot pads in this way.
    windows = np.lib.stride_tricks.sliding_window_view(padded, prefix.shape)[:, 0]
    places = np.flatnonzero(np.isclose(windows, prefix, rtol=1e-6, atol=1e-9).all(axis=(1, 2)))
    return int(places[np.abs(places - expected).argmin()]) if len(places) else None


class PrefixGrammar(Grammar):
    """A grammar under which each chunk begins with its `committed` cells (batch, K, C).

    Those are no longer the policy's to choose, so neither the `rules` nor the budget of `max_tokens` hold for them.
    """

    def __init__(
        self, coder: Coder, rules: parse.Rules, cursors: Integers, max_tokens: int, committed: Integers
    ) -> None:
        super().__init__(coder, coder.rules, cursors, coder.horizon, max_tokens)
        self._bounded, self._committed = rules, committed

    def mask(self) -> NDArray[np.bool_]:
        coder = self._coder
        allowed = parse.mask(self._bounded, coder.arms, self._cursors, self._frames, self._budgets)
        for row in np.flatnonzero(self._in_prefix()):
            _keep_agreeing(
                coder.rules, coder.arms, self._cursors[row], self._committed[row], self._frames, allowed[row]
            )
        return allowed

    def advance(self, tokens: ArrayLike) -> None:
        self._budgets += self._in_prefix()
        super().advance(tokens)

    def _in_prefix(self) -> NDArray[np.bool_]:
        return self._coder.frames_done(self._cursors) < self._committed.shape[1]


def load_forcing_kernels(coder: Coder) -> None:
    """Most prefixes are blended. The first that is forced must not wait for the compiler while the robot moves."""
    geometry = coder.geometry
    start = CodecState(geometry.origin[None], np.zeros((1, len(geometry.grid)), np.int64))
    cells = encode_prefix(coder, start, geometry.actions(start.points, offsets_of([1]), start.points)).cells
    PrefixGrammar(coder, coder.rules, coder.cursors(start), coder.max_tokens(coder.horizon, None), cells[None]).mask()


def most_prefix_tokens(committed: Integers) -> int:
    """An upper bound on the tokens that a chunk spends on its cells (batch, K, C): an escape for each."""
    return committed[0].size * (len(f"{np.abs(committed).max():x}") + 1)


@jit
def _keep_agreeing(
    rules: parse.Rules, arms: Arms, cursor: Integers, cells: Integers, frames: int, allowed: np.ndarray
) -> None:
    """Leave in `allowed` the tokens that agree with the committed cells. If none does, allow one all the same."""
    arm = next_arm(arms, cursor[:, parse.POSITION], frames)
    dims, first, pending = arms.dims[arm], arms.firsts[arm], cursor[arm, parse.PENDING]
    wanted = np.zeros(len(cells) * dims - cursor[arm, parse.POSITION], np.int64)  # This arm's cells from here on.
    for i in range(len(wanted)):
        frame, dim = divmod(cursor[arm, parse.POSITION] + i, dims)
        wanted[i] = cells[frame, arms.columns[arm, dim]] if arms.columns[arm, dim] >= 0 else 0
    single = -1  # The token that is just the next cell.
    for token in range(len(allowed)):
        start, length = rules.offsets[token], rules.offsets[token + 1] - rules.offsets[token]
        agrees = not pending and first + ESCAPE_TOKENS <= token < arms.stops[arm]
        for i in range(min(length, len(wanted))):
            agrees = agrees and rules.values[start + i] == wanted[i]
        allowed[token] &= agrees
        if agrees and length == 1:
            single = token
    if allowed.any():
        return
    # A cell that has no token is escaped: the digits of its magnitude, from the highest, and then its sign.
    digits = abs(wanted[0])
    if single >= 0:
        allowed[single] = True
    elif digits == pending:
        allowed[first + (PLUS if wanted[0] > 0 else MINUS)] = True
    else:
        while digits // DIGITS != pending:
            digits //= DIGITS
        allowed[first + digits % DIGITS] = True
