"""Fitting one profile to its cached paths, and measuring its token counts and reconstruction errors."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from tokenloom.actions.fit.cache import Block, ProfileFile
from tokenloom.actions.fit.merges import ChunkSample, learn_tokens
from tokenloom.actions.geometry.paths import ragged_range
from tokenloom.actions.kernels import segment
from tokenloom.actions.kernels.motion import Integers
from tokenloom.actions.report import ComponentError, ProfileReport
from tokenloom.actions.space import per_column
from tokenloom.actions.vocabulary import Profile, Vocabulary
from tokenloom.core.arithmetic import ceil_div

_ROUND_CELLS = 2_000_000  # A round of learning reads about this many cells, which bounds its memory and time.
_HELD_OUT = 5  # Every fifth episode is held out, beginning with the first.
_IDS_PER_SIZE = 4  # The radius is at most this many times the number of different sizes that cells have.
_FROM_REST = 4  # Every fourth second-order chunk starts from rest, as one does after a pause.


def fit_profile(
    name: str, budget: int, levels: tuple[int, ...], file: ProfileFile, horizon: int
) -> tuple[Profile, ProfileReport]:
    """Learn without the held-out episodes, measure on them, and then go on learning from all."""
    frames = max(geometry.codec_frames(horizon) for geometry, _ in file.blocks)
    profile = Profile(name, budget, frames, levels, 0)
    # A small data set gives a chunk at every frame. A large one is strided, and each round reads one shard of it.
    cells = file.frames * profile.span / _ROUND_CELLS
    stride = min(horizon, math.ceil(cells))
    shards = min(len(file.blocks), math.ceil(cells / stride))
    draw = partial(_sample, file, profile, horizon, stride, shards)
    profile = _with_radius(profile, draw(False, 0))
    hold_out = file.episodes > 1
    profile = learn_tokens(profile, partial(draw, hold_out), 1 if hold_out else shards)
    report = measure_profile(profile, file, horizon, hold_out)
    if hold_out:
        profile = learn_tokens(profile, partial(draw, False), shards)
    return profile, replace(report, vocabulary_used=profile.size)


def measure_profile(profile: Profile, file: ProfileFile, horizon: int, hold_out: bool) -> ProfileReport:
    """Tile every episode with chunks, moving the last one back so that it is whole, and encode and decode them."""
    vocabulary = Vocabulary((profile,))
    tokens = 0
    chunks = 0
    seconds = 0.0
    tallies: dict[str, list[tuple[float, float, float, int]]] = defaultdict(list)
    spaces = {geometry.space for geometry, _ in file.blocks}
    for block in file.read():
        geometry, lengths = block.geometry, np.diff(block.offsets)
        pieces, tiles = ragged_range(ceil_div(lengths, horizon))
        firsts = np.minimum(tiles * horizon, np.maximum(0, lengths[pieces] - horizon))
        path, offsets, state = block.chunks(pieces, firsts, horizon)
        cells = geometry.quantize(path, offsets, state.copy())
        errors = geometry.errors(path, geometry.dequantize(cells, offsets, state))
        for c in (c for c in geometry.components if c.kind != "level"):
            error = errors[c.name]
            relative = (error / per_column(c, "tolerance")[: error.shape[1]]).max()
            name = f"{geometry.space.name} {c.name}" if len(spaces) > 1 else c.name
            tallies[name].append((error.max(), relative, np.square(error).sum(), error.size))
        arms = vocabulary.route(geometry)
        exact = np.diff(offsets) < horizon
        _, id_offsets = segment.encode(vocabulary.trie, arms, cells, geometry.codec_offsets(offsets), exact)
        counted = (block.episodes[pieces] % _HELD_OUT == 0) | (not hold_out)
        tokens += int(np.diff(id_offsets)[counted].sum())
        chunks += int(counted.sum())
        seconds += int(np.diff(offsets)[counted].sum()) / (geometry.fps or math.nan)
    return ProfileReport(
        profile.name,
        file.episodes,
        file.frames - file.bootstrap_frames,
        profile.budget,
        profile.size,
        held_out=ceil_div(file.episodes, _HELD_OUT) if hold_out else 0,
        tokens_per_chunk=tokens / chunks,
        tokens_per_second=None if math.isnan(seconds) else tokens / seconds,
        errors=tuple(_error(name, np.array(rows)) for name, rows in tallies.items()),
    )


def _error(name: str, tallies: np.ndarray) -> ComponentError:
    worst, relative, squares, counts = tallies.T
    return ComponentError(name, float(worst.max()), math.sqrt(squares.sum() / counts.sum()), float(relative.max()))


def _sample(
    file: ProfileFile, profile: Profile, horizon: int, stride: int, shards: int, hold_out: bool, round_number: int
) -> ChunkSample:
    """The chunks that one round of learning reads. Each round starts them at other frames."""
    parts = []
    for block in file.read(round_number % shards, shards):
        room = np.maximum(1, np.diff(block.offsets) - horizon + 1)
        phases = (round_number + block.episodes) * 7919 % np.minimum(stride, room)  # A prime scatters them.
        counts = ceil_div(room - phases, stride)
        if hold_out:
            counts[block.episodes % _HELD_OUT == 0] = 0
        pieces, numbers = ragged_range(counts)
        strings, lengths = _strings(block, pieces, phases[pieces] + numbers * stride, profile, horizon)
        parts.append((strings, lengths, block.episodes[pieces]))
    return ChunkSample(*map(np.concatenate, zip(*parts, strict=True)))


def _strings(
    block: Block, pieces: Integers, firsts: Integers, profile: Profile, horizon: int
) -> tuple[np.ndarray, Integers]:
    """Quantize chunks to padded strings of cells, (chunks, span), and give the length of each."""
    geometry = block.geometry
    path, offsets, state = block.chunks(pieces, firsts, horizon)
    state.steps[::_FROM_REST] = 0
    cells = geometry.quantize(path, offsets, state).clip(-segment.MAX_VALUE - 1, segment.MAX_VALUE + 1)
    frames = np.diff(geometry.codec_offsets(offsets))
    strings = np.zeros((len(pieces), profile.frames, profile.dims), np.int16)
    rows = np.zeros((len(cells), profile.dims), np.int16)
    rows[:, geometry.arms[0].slots] = cells
    strings[np.arange(profile.frames) < frames[:, None]] = rows
    return strings.reshape(len(pieces), profile.span), frames * profile.dims


def _with_radius(profile: Profile, sample: ChunkSample) -> Profile:
    """Choose the radius so that nearly every cell has a token of its own, using at most half of the spare ids."""
    sizes = np.abs(sample.strings)
    # In a small data set a lone glitch is the quantile, and would take an id for every size below it.
    usual = min(int(np.quantile(sizes, 0.99999, method="higher")), _IDS_PER_SIZE * len(np.unique(sizes)))
    return replace(profile, radius=min(max(usual, 2, *profile.levels), profile.affordable_radius, segment.MAX_VALUE))
