"""Mapping a function over batches on all cores, in order and in bounded memory.

Templates and the handling of each record hold the GIL, so this takes processes. They are loky's, which unlike those of
`multiprocessing` never import the user's script again.
"""

import contextlib
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import Any, TypeVar

from tokenloom.core.errors import TokenloomError
from tokenloom.core.resources import release_freed_memory
from tokenloom.distributed.signals import end_with_parent

T = TypeVar("T")
R = TypeVar("R")

_function: Callable[[Any], Any]  # Each worker process has its own.


@contextlib.contextmanager
def ordered_map(
    make: Callable[[], Callable[[T], R]], processes: int
) -> Iterator[Callable[[Iterable[T]], Iterator[tuple[T, R]]]]:
    """Gives a function that pairs each batch with its result. Each process calls `make` once, for its function.

    With fewer than two `processes`, this process does the work.
    """
    if processes < 2:
        function = make()
        yield lambda batches: ((batch, function(batch)) for batch in batches)
        return
    from loky import ProcessPoolExecutor

    release_freed_memory()
    one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pool = ProcessPoolExecutor(processes, initializer=_start, initargs=(make, os.getpid()), env=one_thread)

    def run(batches: Iterable[T]) -> Iterator[tuple[T, R]]:
        pending: deque[tuple[T, Future[R]]] = deque()
        for batch in batches:
            pending.append((batch, pool.submit(_call, batch)))
            if len(pending) > 2 * processes:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        for batch, future in pending:
            yield batch, future.result()

    try:
        yield run
    except BrokenExecutor:
        raise TokenloomError(
            "A tokenizing process was killed, perhaps for lack of memory. The same command goes on from here."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start(make: Callable[[], Callable[[Any], Any]], parent: int) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and is the parent's to report.
    end_with_parent(parent)
    _function = make()


def _call(batch: Any) -> Any:
    return _function(batch)
