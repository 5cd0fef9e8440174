"""Estimating how many frames of a chunk a client has executed, from where the arm has got to.

openpi's clients execute as many frames as they like, and do not say. To go on from the wrong frame would make the arm
jump. So each count of frames is tried with a few models of the arm, each a lag and a delay. One chunk often fits
several of those pairs, but a client and its arm stay as they are, so the evidence adds up over the chunks.
"""

import numpy as np

from tokenloom.actions.kernels.motion import Floats
from tokenloom.robot.safety import Limits

MAX_DELAY = 8
_LAGS = np.array([0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 9, 12])
_MEMORY = 0.9  # The weight of one chunk's evidence against that of the next.
_NOISE = 1e-5  # The squared misfit, as a share of the squared lead, that counts as none.
_TRUST = 3.0  # The evidence that it takes to believe in another count than the expected one.
_LAG_TRUST = 6.0  # The evidence that it takes to believe in a lag that is e times the demonstrated one.


class ProgressEstimator:
    def __init__(self, limits: Limits) -> None:
        self._limits, envelope, cells = limits, limits.envelope, limits.robot.measured_cells
        # A model has a lag for each cell, part of which may be a dead time. It is near the demonstrated one, or else
        # the same for all cells, as in a simulator.
        shown = np.array(envelope.lags)
        usual = np.median(np.array(envelope.lags)[cells]) if cells.any() else 0
        models = [(factor * shown, share, factor) for factor in (0.75, 1, 1.33) for share in (0, 0.4, 0.8)]
        models += [(np.full(len(shown), lag), 0, (1 + lag) / (1 + usual)) for lag in _LAGS]
        totals, shares, slowness = (np.array(each) for each in zip(*models, strict=True))
        self._delays = np.rint(totals * shares[:, None]).astype(int).clip(0, MAX_DELAY)
        self._lags = totals - self._delays
        self._prior = _LAG_TRUST * np.abs(np.log(slowness))
        self._gains = cells / (np.array(envelope.leads[0]) + limits.robot.geometry.grid)
        self._evidence = np.zeros((0, len(self._lags)))  # For each count of frames and each model. Less is better.
        self._believed = -1  # The last estimate.

    def executed(self, before: Floats, commands: Floats, now: Floats, expected: int) -> int:
        """How many commands of a chunk took the arm from the pose `before` (1, P) to the pose `now`.

        `commands` (MAX_DELAY + N, P) are those that were executed before the chunk, and then the chunk's.
        """
        geometry = self._limits.robot.geometry
        count = len(commands) - MAX_DELAY
        targets = geometry.between(before, commands)
        reached = geometry.between(before, now)
        # A real arm sags as it did in the demonstrations, and a simulated one does not: both are tried.
        sag = np.array([self._limits.envelope.offsets, np.zeros(len(geometry.grid))])[:, None]
        poses = np.zeros((count + 1, 2, len(self._lags), len(geometry.grid)))
        for frame in range(count):
            target = np.take_along_axis(targets, MAX_DELAY + frame - self._delays, axis=0) - sag
            poses[frame + 1] = poses[frame] + (target - poses[frame]) / (1 + self._lags)
        # Friction may also have kept a joint from moving at all. The joints that were sent furthest say the most.
        misfits = np.square(np.minimum(np.abs(poses - reached).min(axis=1), np.abs(reached)) * self._gains)
        weights = np.square(np.ptp(targets[MAX_DELAY:], axis=0) * self._gains)
        evidence = np.log(misfits @ weights / (weights.sum() + 1e-3) + _NOISE)
        if self._evidence.shape == evidence.shape:
            evidence += _MEMORY * self._evidence
        self._evidence = evidence
        costs = (evidence + self._prior).min(axis=1)
        costs[expected] -= _TRUST
        if self._believed != expected and 0 <= self._believed < len(costs):
            costs[self._believed] -= _TRUST  # Without new evidence, a client goes on as it has.
        self._believed = int(costs.argmin())
        return self._believed
