"""A look at the examples of a token store, for `tokenloom data show` and the report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.data.examples import Example
from tokenloom.sources.io.notes import Note

T = TypeVar("T")


@dataclass(frozen=True)
class Curve:
    """The values of one column at some frames of an episode."""

    episode: int
    """An index into `JointPlot.episodes`."""
    role: Literal["commanded", "measured", "idle", "spike", "demonstrated", "predicted"]
    frames: NDArray[np.int64]
    values: NDArray[np.float64]


@dataclass(frozen=True)
class JointPlot:
    """One column of a robot's actions or states, over time."""

    title: str
    episodes: list[str]
    curves: list[Curve]


@dataclass(frozen=True)
class FilmStrip:
    """Some frames of one camera in one episode."""

    episode: str
    camera: str
    frames: list[int]
    pixels: NDArray[np.uint8]
    """(frames, height, width, 3)"""


@dataclass(frozen=True)
class Preview:
    lengths: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """The tokens in each document or sequence of the split."""
    examples: Iterable[tuple[int, Example]] = ()
    """Each document or sequence with its loss mask, after the number of its source. They are read on demand."""
    notes: Iterable[Note] = ()
    """What the context cuts off or leaves out."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of the JSON result, such as a robot's episodes and columns."""
    plots: Sequence[JointPlot] = ()
    strips: Iterable[FilmStrip] = ()


def in_turns(sources: Iterable[Iterator[T]]) -> Iterator[T]:
    """One item of each source in turn, so that a few examples show every source."""
    return (item for items in zip_longest(*sources) for item in items if item is not None)
