"""Going through episodes in bounded memory: their action chunks in batches, and even samples of their frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenloom.actions.geometry.paths import Boundary
from tokenloom.actions.kernels.motion import Floats
from tokenloom.core.arithmetic import ceil_div
from tokenloom.robot.embodiment import Robot
from tokenloom.sources.robot.episodes import Episode

_SAMPLE_NUMBERS = 1 << 22  # The codec and the statistics are fitted on an even sample of about this many numbers.
_BATCH_NUMBERS = 1 << 20


def episode_chunks(
    robot: Robot, episode: Episode, horizon: int, first: int = 0, stride: int = 1
) -> Iterator[tuple[Floats, Boundary]]:
    """The action chunks of an episode and their boundaries, in batches of bounded size."""
    frames = np.arange(first, len(episode.actions), stride)
    size = max(1, _BATCH_NUMBERS // (horizon * robot.space.width))
    for start in range(0, len(frames), size):
        yield robot.chunks(episode.actions, states_of(episode), frames[start : start + size], horizon)


def states_of(episode: Episode) -> Floats:
    """In training every episode has states, if only of width 0."""
    assert episode.states is not None
    return episode.states


def stride_for(episodes: Sequence[Episode], width: int) -> int:
    """The stride at which a sample of frames with `width` numbers each stays within `_SAMPLE_NUMBERS`."""
    return ceil_div(sum(len(episode.actions) for episode in episodes) * max(1, width), _SAMPLE_NUMBERS)


def even_sample(episodes: Sequence[Episode]) -> Sequence[Episode]:
    """Evenly spaced whole episodes, for statistics that need consecutive frames."""
    return episodes[:: stride_for(episodes, episodes[0].actions.shape[1] + states_of(episodes[0]).shape[1])]
