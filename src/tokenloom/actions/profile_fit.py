"""From a spool to a profile and its figures."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from tokenloom.actions import cover
from tokenloom.actions.geometry import offsets_of, ragged_range
from tokenloom.actions.learn import Sample, learn
from tokenloom.actions.motion import Integers
from tokenloom.actions.profile import Profile
from tokenloom.actions.report import Error, ProfileReport
from tokenloom.actions.space import per_column
from tokenloom.actions.spool import Block, Spool
from tokenloom.actions.vocabulary import Vocabulary

_ROUND_CELLS = 2_000_000  # A round of learning reads about this many. It bounds the memory and the time.
_HELD_OUT = 5  # Every fifth episode, from the first.
_IDS_PER_SIZE = 4  # The radius is at most this many times the number of different sizes that cells have.
_FROM_REST = 4  # Every fourth second-order chunk starts from rest, as one does after a pause.


def fit_profile(
    name: str, budget: int, levels: tuple[int, ...], spool: Spool, horizon: int
) -> tuple[Profile, ProfileReport]:
    """Learn without the held-out episodes, measure on them, and then go on learning from all."""
    frames = max(int(lane.geometry.coded(offsets_of([horizon]))[1]) for lane, _ in spool.blocks)
    profile = Profile(name, budget, frames, levels, 0)
    # Little data is read as chunks from every frame. Much is read sparsely, and a share in each round.
    cells = spool.frames * profile.span / _ROUND_CELLS
    stride = min(horizon, math.ceil(cells))
    shards = min(len(spool.blocks), math.ceil(cells / stride))
    draw = partial(_sample, spool, profile, horizon, stride, shards)
    profile = _with_radius(profile, draw(False, 0))
    hold_out = spool.episodes > 1
    profile = learn(profile, partial(draw, hold_out), 1 if hold_out else shards)
    report = measure_profile(profile, spool, horizon, hold_out)
    if hold_out:
        profile = learn(profile, partial(draw, False), shards)
    return profile, replace(report, vocabulary_used=profile.size)


def measure_profile(profile: Profile, spool: Spool, horizon: int, hold_out: bool) -> ProfileReport:
    """Tile every episode with chunks, the last of which is moved back to be whole."""
    vocabulary, tokens, chunks, seconds = Vocabulary((profile,)), 0, 0, 0.0
    tallies: dict[str, list[tuple[float, float, float, int]]] = defaultdict(list)
    spaces = {lane.space for lane, _ in spool.blocks}
    for block in spool.replay():
        lane, geometry, lengths = block.lane, block.lane.geometry, np.diff(block.offsets)
        pieces, tiles = ragged_range(-(-lengths // horizon))
        firsts = np.minimum(tiles * horizon, np.maximum(0, lengths[pieces] - horizon))
        path, offsets, state = block.chunks(pieces, firsts, horizon)
        cells = geometry.quantize(path, offsets, state.copy())
        errors = geometry.errors(path, geometry.replay(cells, offsets, state))
        for c in (c for c in geometry.components if c.kind != "level"):
            error = errors[c.name]
            relative = (error / per_column(c, "tolerance")[: error.shape[1]]).max()
            name = f"{lane.space.name} {c.name}" if len(spaces) > 1 else c.name
            tallies[name].append((error.max(), relative, np.square(error).sum(), error.size))
        arms = vocabulary.deal([lane.arm], geometry)
        _, id_offsets = cover.encode(vocabulary.trie, arms, cells, geometry.coded(offsets), np.diff(offsets) < horizon)
        counted = (block.episodes[pieces] % _HELD_OUT == 0) | (not hold_out)
        tokens, chunks = tokens + int(np.diff(id_offsets)[counted].sum()), chunks + int(counted.sum())
        seconds += int(np.diff(offsets)[counted].sum()) / (geometry.fps or math.nan)
    return ProfileReport(
        profile.name,
        spool.episodes,
        spool.frames,
        profile.budget,
        profile.size,
        held_out=-(-spool.episodes // _HELD_OUT) if hold_out else 0,
        tokens_per_chunk=tokens / chunks,
        tokens_per_second=None if math.isnan(seconds) else tokens / seconds,
        errors=tuple(_error(name, np.array(rows)) for name, rows in tallies.items()),
    )


def _error(name: str, tallies: np.ndarray) -> Error:
    worst, relative, squares, counts = tallies.T
    return Error(name, float(worst.max()), math.sqrt(squares.sum() / counts.sum()), float(relative.max()))


def _sample(
    spool: Spool, profile: Profile, horizon: int, stride: int, shards: int, hold_out: bool, turn: int
) -> Sample:
    """The chunks of one round. Each round starts them at other frames."""
    parts = []
    for block in spool.replay(turn % shards, shards):
        room = np.maximum(1, np.diff(block.offsets) - horizon + 1)
        phases = (turn + block.episodes) * 7919 % np.minimum(stride, room)
        counts = -((phases - room) // stride) * ~(hold_out & (block.episodes % _HELD_OUT == 0))
        pieces, numbers = ragged_range(counts)
        parts.append(
            (*_strings(block, pieces, phases[pieces] + numbers * stride, profile, horizon), block.episodes[pieces])
        )
    return Sample(*map(np.concatenate, zip(*parts, strict=True)))


def _strings(
    block: Block, pieces: Integers, firsts: Integers, profile: Profile, horizon: int
) -> tuple[np.ndarray, Integers]:
    geometry, (path, offsets, state) = block.lane.geometry, block.chunks(pieces, firsts, horizon)
    state.steps[::_FROM_REST] = 0
    cells = geometry.quantize(path, offsets, state).clip(-cover.MAX_VALUE - 1, cover.MAX_VALUE + 1)
    frames = np.diff(geometry.coded(offsets))
    strings = np.zeros((len(pieces), profile.frames, profile.dims), np.int16)
    rows = np.zeros((len(cells), profile.dims), np.int16)
    rows[:, block.lane.arm.slots] = cells
    strings[np.arange(profile.frames) < frames[:, None]] = rows
    return strings.reshape(len(pieces), profile.span), frames * profile.dims


def _with_radius(profile: Profile, sample: Sample) -> Profile:
    """Nearly every cell gets a token of its own, as far as half of the spare ids allow."""
    sizes = np.abs(sample.strings)
    # In little data a lone glitch is the quantile, and would take an id for every size below it.
    usual = min(int(np.quantile(sizes, 0.99999, method="higher")), _IDS_PER_SIZE * len(np.unique(sizes)))
    return replace(
        profile, radius=min(max(usual, 2, *profile.levels), (profile.budget - profile.size) // 4, cover.MAX_VALUE)
    )
