"""The one pass over the source: check each episode, note what is odd, and route its arms to their spools."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tokenloom.actions.geometry import BadValue, Geometry, offsets_of
from tokenloom.actions.inputs import Context, context_after, located, start
from tokenloom.actions.motion import Floats, Integers
from tokenloom.actions.records import Record
from tokenloom.actions.report import ConstantColumns, Jump
from tokenloom.actions.space import ActionSpace, arms_of, dimensions
from tokenloom.actions.spool import Block, Lane, Spool
from tokenloom.core.errors import InputError

_BLOCK_NUMBERS = 1 << 18
_MOST_WAITING = 16  # Spaces and rates with a block in the making.
_MOST_JUMPS = 20
_JUMP_FACTOR = 10  # Times the column's 99th percentile of steps, and at least that many cells.


@dataclass(frozen=True)
class _Piece:
    name: str
    first: int  # The frame of its episode that it begins at.
    numbers: dict[str, int]  # Its episode's number in each profile.
    rows: Floats
    context: Context


@dataclass
class _Route:
    """The lanes of one space at one rate, and the pieces that wait to be written."""

    space: ActionSpace
    geometry: Geometry
    lanes: list[Lane]
    pieces: list[_Piece] = field(default_factory=list)
    numbers: int = 0


class Staged:
    """All that is known of a source once it has been read."""

    def __init__(self, records: Iterable[Record], folder: Path, rate: float | None) -> None:
        self.spools: dict[str, Spool] = {}
        self.rates: dict[ActionSpace, set[float | None]] = {}
        self.episodes = self.frames = self.jump_count = 0
        self.jumps: list[Jump] = []
        self._ranges: dict[ActionSpace, Floats] = {}
        self._routes: dict[tuple[ActionSpace, float | None], _Route] = {}
        for record in records:
            self._add(record, self._route(record, folder, rate))
        self._flush_all()

    @property
    def constant_columns(self) -> tuple[ConstantColumns, ...]:
        found = (
            ConstantColumns(space.name, tuple(int(c) for c in np.flatnonzero(low == high) if c not in space.ignored))
            for space, (low, high) in self._ranges.items()
        )
        return tuple(each for each in found if each.columns)

    def _route(self, record: Record, folder: Path, rate: float | None) -> _Route:
        space, fps = key = record.space, record.fps
        if key not in self._routes:
            if len(self._routes) >= _MOST_WAITING:
                self._flush_all()
            try:
                lanes = [Lane(space, arm, Geometry(arm.components, fps, rate)) for arm in arms_of(space)]
            except InputError as error:
                raise InputError(f"{record.name}: {error}") from None
            self._routes[key] = _Route(space, Geometry(space.components, fps, rate), lanes)
            self.rates.setdefault(space, set()).add(fps)
            for arm in arms_of(space):
                self.spools.setdefault(arm.profile, Spool(folder / f"{len(self.spools)}.spool"))
        return self._routes[key]

    def _add(self, record: Record, route: _Route) -> None:
        """A long episode is cut into pieces. Each takes its context from the two frames before it."""
        actions, numbers = record.actions, {}
        begin, size = 2 if record.context is None else 0, max(1024, _BLOCK_NUMBERS // route.space.width)
        for name in dict.fromkeys(lane.arm.profile for lane in route.lanes):
            spool = self.spools[name]
            numbers[name], spool.episodes, spool.frames = (
                spool.episodes,
                spool.episodes + 1,
                spool.frames + len(actions),
            )
        self.episodes, self.frames = self.episodes + 1, self.frames + len(actions)
        for first in range(begin, len(actions), size):
            context = record.context if first == 0 and record.context is not None else _bootstrap(route, record, first)
            # A copy, as the source may fill the same array again.
            rows = np.array(actions[first : first + size], np.float64)
            route.pieces.append(_Piece(record.name, first, numbers, rows, context))
            route.numbers += rows.size
            if route.numbers >= _BLOCK_NUMBERS:
                self._flush(route)

    def _flush_all(self) -> None:
        for route in self._routes.values():
            if route.pieces:
                self._flush(route)
        self._routes.clear()

    def _flush(self, route: _Route) -> None:
        pieces, route.pieces, route.numbers = route.pieces, [], 0
        rows, offsets = np.concatenate([p.rows for p in pieces]), offsets_of([len(p.rows) for p in pieces])
        context = {key: np.concatenate([p.context[key] for p in pieces]) for key in pieces[0].context}
        for lane in route.lanes:
            state = start(lane.geometry, len(pieces), context, lambda row: pieces[row].name)
            try:
                path = lane.geometry.path(rows, offsets, state.points)
                lane.geometry.quantize(path, offsets, state.copy())
            except BadValue as error:
                raise located(error, offsets, [(p.name, p.first) for p in pieces]) from None
            episodes = np.array([p.numbers[lane.arm.profile] for p in pieces])
            self.spools[lane.arm.profile].append(Block(lane, episodes, offsets, path, state.points, state.steps))
            self._find_jumps(lane.geometry, lane.geometry.deltas(path, offsets, state.points), offsets, pieces)
        low, high = self._ranges.get(route.space, rows[[0, 0]])
        self._ranges[route.space] = np.array([np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))])

    def _find_jumps(self, geometry: Geometry, deltas: Floats, offsets: Integers, pieces: list[_Piece]) -> None:
        sizes = np.abs(geometry.vectors(deltas))
        usual = np.maximum(np.quantile(sizes, 0.99, axis=0, method="lower"), geometry.grid)
        found = np.argwhere(sizes > _JUMP_FACTOR * usual)
        columns = [column for c in geometry.components for column in c.columns[: dimensions(c)]]
        for row, cell in found[: _MOST_JUMPS - len(self.jumps)].tolist():
            number = int(np.searchsorted(offsets, row, side="right")) - 1
            frame = pieces[number].first + row - int(offsets[number])
            self.jumps.append(Jump(pieces[number].name, frame, columns[cell], float(sizes[row, cell])))
        self.jump_count += len(found)


def _bootstrap(route: _Route, record: Record, first: int) -> Context:
    geometry, offsets = route.geometry, offsets_of([2])
    try:
        path = geometry.path(np.array(record.actions[first - 2 : first], np.float64), offsets, geometry.origin[None])
    except BadValue as error:
        raise located(error, offsets, [(record.name, first - 2)]) from None
    return context_after(route.space, geometry, path[:1], path[1:])
