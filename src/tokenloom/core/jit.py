"""Compiling functions with numba, whether or not there is a folder to cache them in."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from numba import njit

log = logging.getLogger(__name__)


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
