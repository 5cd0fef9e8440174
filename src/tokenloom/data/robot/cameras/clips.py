"""A clip is one camera's frames in one episode. The clips of a run are worked through on all cores."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.core.errors import InputError, MissingExtra
from tokenloom.core.fingerprints import fingerprint
from tokenloom.core.resources import count_cores
from tokenloom.sources.robot.cameras.footage import Footage, NoFootage
from tokenloom.sources.robot.episodes import Episode

T = TypeVar("T")
R = TypeVar("R")

_NAMED_PROBLEMS = 10


@dataclass(frozen=True)
class Outline:
    """What cameras need of an episode. It is small enough to keep for all of them."""

    name: str
    count: int
    actions: str
    """Their hash. It tells apart episodes whose files happen to have the same size and time."""
    footage: Mapping[str, Footage]

    @classmethod
    def of(cls, episode: Episode) -> "Outline":
        actions = hashlib.sha256(np.asarray(episode.actions, "<f8").tobytes()).hexdigest()
        return cls(episode.name, len(episode.actions), actions, episode.footage)


@dataclass(frozen=True)
class Clip:
    episode: Outline
    key: str
    first: int
    """The row of the source's frames file at which the episode begins."""

    @property
    def count(self) -> int:
        return self.episode.count

    @property
    def footage(self) -> Footage:
        if self.key not in self.episode.footage:
            raise NoFootage("The episode has no such camera.")
        return self.episode.footage[self.key]

    @cached_property
    def stamp(self) -> str:
        """It changes when the frames may have changed, and not when their files are moved."""
        footage = self.episode.footage.get(self.key)
        return fingerprint([self.episode.actions, self.key, footage and footage.stamp()])


def clips_of(episodes: Sequence[Outline], key: str) -> list[Clip]:
    """`episodes` are all those of one source."""
    firsts = offsets_of([episode.count for episode in episodes]).tolist()
    return [Clip(episode, key, first) for episode, first in zip(episodes, firsts, strict=False)]


@contextlib.contextmanager
def on_all_cores(work: Callable[[T], R], items: Sequence[T]) -> Iterator[Iterator[R | InputError]]:
    """Gives the result for each item, in order, or what was wrong with its input.

    Threads suffice, because decoding, resizing and hashing all release the GIL.
    """

    def attempt(item: T) -> R | InputError:
        try:
            return work(item)
        except MissingExtra:  # That is no fault of the item.
            raise
        except InputError as error:
            return error.with_traceback(None)  # The traceback would keep frames in memory.

    pool = ThreadPoolExecutor(count_cores())
    try:
        yield pool.map(attempt, items)
    finally:
        pool.shutdown(cancel_futures=True)


def refuse_broken(clips: Sequence[Clip], results: Sequence[object]) -> None:
    """Name all the clips whose result is an error at once, so that the user need not find them one launch at a time."""
    pairs = zip(clips, results, strict=True)
    problems = [f"{c.episode.name}, camera {c.key!r}: {each}" for c, each in pairs if isinstance(each, InputError)]
    if problems:
        more = [f"and {len(problems) - _NAMED_PROBLEMS:,} more"] if problems[_NAMED_PROBLEMS:] else []
        raise InputError(
            "\n  ".join(["These camera frames cannot be used:", *problems[:_NAMED_PROBLEMS], *more])
            + "\nRepair them, leave their episodes out with --data.exclude-episodes, or name other --data.cameras."
        )
