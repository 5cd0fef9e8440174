"""Reading a run that is still training, whose trainer may prune a checkpoint at any moment."""

import functools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec, TypeVar

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_chosen: ContextVar[list[Path]] = ContextVar("chosen")


def note_choice(checkpoint: Path) -> None:
    """Tell the enclosing `retry_if_pruned`, if there is one, that a rule has picked this checkpoint."""
    _chosen.get([]).append(checkpoint)


def retry_if_pruned(read: Callable[P, T]) -> Callable[P, T]:
    """Call `read` again if it fails on a checkpoint that a rule picked and that is gone. The rule then picks anew."""

    @functools.wraps(read)
    def retrying(*arguments: P.args, **options: P.kwargs) -> T:
        while True:
            chosen: list[Path] = []
            token = _chosen.set(chosen)
            try:
                return read(*arguments, **options)
            except Exception as error:  # Each library has its own error for a missing file, but all name the file.
                pruned = [path for path in chosen if path.name in str(error) and not path.exists()]
                if not pruned:
                    raise
                log.info("%s was pruned while it was read, so the rule's next choice is taken.", pruned[0])
            finally:
                _chosen.reset(token)

    return retrying
