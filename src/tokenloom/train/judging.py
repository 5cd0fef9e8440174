"""What validation adds for a policy: its error in physical units, and its score in an environment."""

import math
from collections import defaultdict

import numpy as np

from tokenloom.actions.geometry import offsets_of
from tokenloom.core.seeds import derive_seed
from tokenloom.data.robot_examples import RobotExamples
from tokenloom.infer.chunks import Planner, Request

_BATCH = 64


def chunk_errors(planner: Planner, examples: RobotExamples, count: int) -> dict[str, float]:
    """The RMS distance of sampled chunks from the demonstrated ones, by component, on evenly spread frames.

    "error/NAME" is the policy's, and "still/NAME" that of repeating the last command.
    """
    translator, squares = planner.translator, defaultdict(list)
    indices = np.unique(np.linspace(0, len(examples) - 1, min(count, len(examples))).astype(int)).tolist()
    for first in range(0, len(indices), _BATCH):
        moments = {index: examples.moment(index) for index in indices[first : first + _BATCH]}
        requests = [
            Request(m.robot, m.task, m.history, m.start, np.random.default_rng(derive_seed("error", index)))
            for index, m in moments.items()
        ]
        for moment, plan in zip(
            moments.values(), planner.plan(requests, translator.settings.temperature or 0), strict=True
        ):
            robot, frames = translator.robots[moment.robot], len(moment.actions)
            held = robot.holding(moment.actions[0] if moment.previous is None else moment.previous)
            true, *guesses = (
                robot.geometry.path(np.array(rows), offsets_of([frames]), moment.start.points)
                for rows in (moment.actions, plan.frames(frames), [held] * frames)
            )
            for kind, guess in zip(("error", "still"), guesses, strict=True):
                for component, errors in robot.geometry.errors(true, guess).items():
                    name = f"{robot.name}.{component}" if len(translator.robots) > 1 else component
                    squares[f"{kind}/{name}"].append(np.square(errors).ravel())
    return {name: math.sqrt(np.concatenate(parts).mean()) for name, parts in squares.items()}
