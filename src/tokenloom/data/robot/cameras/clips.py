"""A clip is one camera's frames in one episode. The clips of a run are worked through on all cores."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from tokenloom.actions.geometry.paths import offsets_of
from tokenloom.core.errors import InputError
from tokenloom.core.resources import count_cores
from tokenloom.sources.robot.cameras.footage import Footage
from tokenloom.sources.robot.episodes import Episode

T = TypeVar("T")
R = TypeVar("R")

_NAMED_PROBLEMS = 10


@dataclass(frozen=True)
class Clip:
    episode: str
    key: str
    footage: Footage | None
    """None if the episode lacks this camera."""
    first: int
    """The row of the source's frames file at which the episode begins."""
    count: int


def clips_of(episodes: Sequence[Episode], key: str) -> list[Clip]:
    """`episodes` are all those of one source."""
    firsts = offsets_of([len(episode.actions) for episode in episodes]).tolist()
    return [
        Clip(e.name, key, e.footage.get(key), first, len(e.actions))
        for e, first in zip(episodes, firsts[:-1], strict=True)
    ]


@contextlib.contextmanager
def on_all_cores(work: Callable[[T], R], items: Sequence[T]) -> Iterator[Iterator[R | InputError]]:
    """Gives the result for each item, in order, or what was wrong with its input.

    Threads suffice, because decoding, resizing and hashing all release the GIL.
    """

    def attempt(item: T) -> R | InputError:
        try:
            return work(item)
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
    problems = [f"{c.episode}, camera {c.key!r}: {each}" for c, each in pairs if isinstance(each, InputError)]
    if problems:
        more = [f"and {len(problems) - _NAMED_PROBLEMS:,} more"] if problems[_NAMED_PROBLEMS:] else []
        raise InputError(
            "\n  ".join(["These camera frames cannot be used:", *problems[:_NAMED_PROBLEMS], *more])
            + "\nRepair them, leave their episodes out with --data.exclude-episodes, or name other --data.cameras."
        )
