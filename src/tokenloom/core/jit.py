"""Compiling functions with numba, whether or not there is a folder to cache them in."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core import event

log = logging.getLogger(__name__)


class _FirstCompilation(event.Listener):
    """Explains, once, the wait at a terminal. Code that comes from the cache starts no such event."""

    has_told = False

    def on_start(self, started: Any) -> None:
        is_ours = str(started.data["dispatcher"].py_func.__module__).startswith("tokenloom.")
        if is_ours and not self.has_told and sys.stderr.isatty():
            self.has_told = True
            log.info("Compiling kernels for this processor. That takes some seconds, and only the first time.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _FirstCompilation())


def compiler(**options: Any) -> Any:
    """A decorator that compiles a function on first use, with these further options of `numba.njit`."""
    options |= {"nogil": True, "error_model": "numpy"}  # That error model leaves out the check for a division by zero.

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # numba can write neither beside the source nor in the home folder.
            _warn_once()
            return njit(**options)(function)

    return decorate


@functools.cache
def _warn_once() -> None:
    log.warning(
        "Compiled code cannot be cached here, so each start compiles it. Set NUMBA_CACHE_DIR to a writable folder."
    )
