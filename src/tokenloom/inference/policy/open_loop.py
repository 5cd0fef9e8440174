"""Open-loop evaluation: the distance of sampled action chunks from the demonstrated ones, without an environment."""

import math
from collections import defaultdict

import numpy as np

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.core.seeds import derive_seed
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.inference.policy.action_sampler import ActionSampler, ChunkQuery
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor

_BATCH_SIZE = 64


def chunk_errors(network: PolicyNetwork, processor: Processor, examples: RobotDataset, count: int) -> dict[str, float]:
    """The RMS error of each component in physical units, on `count` evenly spread frames.

    "error/NAME" is the policy's error, and "still/NAME" that of a baseline that holds the last command.
    The network must be in eval mode.
    """
    sampler, squares = ActionSampler(network, processor), defaultdict(list)
    indices = np.unique(np.linspace(0, len(examples) - 1, min(count, len(examples))).astype(int)).tolist()
    for first in range(0, len(indices), _BATCH_SIZE):
        samples = {index: examples.sample(index) for index in indices[first : first + _BATCH_SIZE]}
        queries = [
            ChunkQuery(sample.observation, sample.start, np.random.default_rng(derive_seed("error", index)))
            for index, sample in samples.items()
        ]
        chunks = sampler.sample(queries, processor.settings.temperature)
        for sample, chunk in zip(samples.values(), chunks, strict=True):
            robot, frames = processor.robots[sample.observation.robot], len(sample.actions)
            held = robot.holding(sample.actions[0] if sample.previous is None else sample.previous)
            true, *guesses = (
                robot.geometry.path(np.array(actions), offsets_of([frames]), sample.start.points)
                for actions in (sample.actions, chunk.frames(frames), [held] * frames)
            )
            for kind, guess in zip(("error", "still"), guesses, strict=True):
                for component, errors in robot.geometry.errors(true, guess).items():
                    name = f"{robot.name}.{component}" if len(processor.robots) > 1 else component
                    squares[f"{kind}/{name}"].append(np.square(errors).ravel())
    return {name: math.sqrt(np.concatenate(parts).mean()) for name, parts in squares.items()}
