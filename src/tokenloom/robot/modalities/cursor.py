"""The cursor: the progress of the action chunk that is being decoded.

Action tokens stand for steps, and span varying numbers of frames. Given only the tokens, the network would have to
add them up to know where the robot will be. So each position is also given the state of the codec's parser.
"""

import numpy as np

from tokenloom.actions.coder import Coder
from tokenloom.actions.kernels.motion import Floats, Integers
from tokenloom.actions.kernels.parse import PENDING, POSITION, STEPS
from tokenloom.actions.space import per_column
from tokenloom.robot.embodiment import Robot
from tokenloom.robot.normalize import CLIP, Normalizer


class CursorEncoder:
    """Turns the parser's cursors, which `actions/kernels/parse.py` describes, into features for one robot."""

    def __init__(self, robot: Robot, normalize_points: Normalizer, coder: Coder) -> None:
        self._coder, self._normalize_points = coder, normalize_points
        geometry = coder.geometry
        arms, dims = coder.arms.columns.shape
        # Where a flattened cursor holds the last step and the sum of the steps, for each cell of a frame.
        arm, dim = np.nonzero(coder.arms.columns >= 0)
        self._steps = (arm * (STEPS + 2 * dims) + STEPS + dim)[np.argsort(coder.arms.columns[arm, dim])]
        self._totals, self._one_hot = self._steps + dims, np.eye(dims)
        # For each absolute linear column: its number in an action, in a point and in a step, and its scale.
        linear = [
            (column, geometry.points[c.name].start + i, geometry.cells[c.name].start + i, per_column(c, "scale")[i])
            for c in robot.space.components
            if (c.kind, c.mode) == ("linear", "absolute")
            for i, column in enumerate(c.columns)
        ]
        self._points, self._cells = (np.array([each[i] for each in linear], int) for i in (1, 2))
        # A gap is the distance from such a column to the state column that matches it, or to one that
        # `robot.offsets` pairs with that, such as an object's position.
        gaps = [
            (source, point, cell, scale)
            for column, point, cell, scale in linear
            if (match := robot.matching[column]) >= 0
            for source in (match, *(first for first, second in robot.settings.offsets if second == match))
        ]
        self._sources, self._targets, cells = (np.array([each[i] for each in gaps], int) for i in range(3))
        self._gap_scales = np.array([each[3] for each in gaps])
        self._gap_grid = geometry.grid[cells]
        self.width = 2 * len(geometry.grid) + len(geometry.origin) + len(gaps) + arms * (dims + 3)

    def __call__(self, states: Floats, starts: Floats, cursors: Integers, hides_state: bool = False) -> Floats:
        """(batch, time, width) features, for cursors (batch, time, arms, columns).

        `states` (batch, S) are the present states, and `starts` (batch, P) the points that the chunks start from.
        With `hides_state`, the features that would give the pose away are zeros.
        """
        flat = cursors.reshape(*cursors.shape[:2], -1)
        totals = flat.take(self._totals, axis=-1)
        reached = starts[:, None] + np.zeros((flat.shape[1], 1))
        reached[..., self._points] += totals[..., self._cells] * self._coder.geometry.grid[self._cells]
        gaps = (states[:, None, self._sources] * self._gap_scales - reached[..., self._targets]) / self._gap_grid
        points = self._normalize_points(reached)
        if hides_state:
            gaps, points = np.zeros_like(gaps), np.zeros_like(points)
        moves = np.concatenate([flat.take(self._steps, axis=-1), totals, gaps, cursors[..., PENDING]], axis=-1)
        frames, dims = np.divmod(cursors[..., POSITION], self._coder.arms.dims)
        next_dim = self._one_hot[dims].reshape(*flat.shape[:2], -1)
        progress = 2 * frames / self._coder.horizon - 1, 0.5**frames  # The second tells the first frames apart.
        # The moves are in grid units. asinh keeps a single unit visible and compresses large values.
        moves = np.minimum(np.maximum(np.arcsinh(moves) / 2, -CLIP), CLIP)
        return np.concatenate([moves, points, next_dim, *progress], axis=-1)
