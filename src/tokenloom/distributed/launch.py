"""Data-parallel workers on one machine. The calling process is rank 0, and starts the others as subprocesses.

Run as a module, this file is one of those subprocesses. It imports PyTorch late, so that all ranks load it at once.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from tokenloom.core.errors import InputError, TokenloomError, WorkerLost, WorkerStalled
from tokenloom.core.log import reporting
from tokenloom.distributed.signals import (
    blocking_stop_signals,
    describe_death,
    end_with_parent,
    handling,
    stop_requests,
    unblock_stop_signals,
)

if TYPE_CHECKING:
    import torch

    from tokenloom.distributed.collectives import Collectives

_POLL_SECONDS = 0.01
_LOST_CONTACT = 3  # This is an exit status.


@dataclass(frozen=True)
class LocalRank:
    """One worker's place in the launch. `folder` holds the rendezvous file and the workers' error reports."""

    folder: Path
    rank: int
    world_size: int
    processes: tuple[subprocess.Popen[bytes], ...] = ()  # Rank 0 holds those of the other ranks.

    def join(self, device: torch.device, minutes: float | None) -> contextlib.AbstractContextManager[Collectives]:
        """Join the process group. That blocks while any rank is missing, so rank 0 first sees that none is."""
        from tokenloom.distributed.process_group import local_group
        from tokenloom.distributed.watchdog import Stall, Watchdog, minutes_to_start

        (self.folder / f"ready-{self.rank}").touch()
        stall = Stall(minutes_to_start(minutes))
        while self.rank == 0 and (late := self._not_ready()):
            self.raise_failure()
            time.sleep(_POLL_SECONDS)
            stall.tick(_POLL_SECONDS, late)
        watchdog = Watchdog(minutes, check=self.raise_failure)  # NCCL does not notice that a rank has died.
        return local_group(self.folder / "rendezvous", self.rank, self.world_size, device, watchdog)

    def _not_ready(self) -> list[int]:
        return [rank for rank in range(self.world_size) if not (self.folder / f"ready-{rank}").exists()]

    def raise_failure(self) -> None:
        """Raise the reason why a subprocess failed, if one has, unless it only lost contact with another."""
        for rank, process in enumerate(self.processes, start=1):
            report, status = self.folder / f"error-{rank}", process.poll()
            if report.exists():
                raise pickle.loads(report.read_bytes()) from None
            if status not in (None, 0, _LOST_CONTACT):
                raise TokenloomError(describe_death(f"Worker {rank}", status, "--workers")) from None


@contextlib.contextmanager
def launch(main: Callable[[LocalRank, threading.Event], object], world_size: int) -> Iterator[LocalRank]:
    """Call `main` with its place and its stop event on ranks 1 and up, and give the caller rank 0.

    The subprocesses end with the `with` block, and a failure of theirs is raised from it.
    """
    try:
        job = pickle.dumps((sys.path, cloudpickle.dumps(main)))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"Your objects cannot be sent to other workers ({error}). Use workers = 1.") from error
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder, contextlib.ExitStack() as stack:
        Path(folder, "job").write_bytes(job)
        processes = []
        for rank in range(1, world_size):
            command = [sys.executable, "-P", "-m", __name__, folder, str(rank), str(world_size), str(os.getpid())]
            with blocking_stop_signals():
                processes.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL)))
                stack.callback(processes[-1].kill)
        leader = LocalRank(Path(folder), 0, world_size, tuple(processes))
        stack.enter_context(handling([signal.SIGURG], lambda *_: leader.raise_failure()))
        try:
            yield leader
        except WorkerLost:
            deadline = time.monotonic() + 5  # A worker closes its connections a moment before it ends.
            while time.monotonic() < deadline:
                leader.raise_failure()
                time.sleep(_POLL_SECONDS)
            raise


def _run_subprocess(folder: Path, rank: int, world_size: int, parent: int) -> int:
    """Returns the exit status."""
    end_with_parent(parent)
    with stop_requests(quiet=True) as stop, reporting():
        try:
            unblock_stop_signals()
            sys.path[:], main = pickle.loads((folder / "job").read_bytes())
            pickle.loads(main)(LocalRank(folder, rank, world_size), stop)
        except (WorkerLost, KeyboardInterrupt):
            return _LOST_CONTACT
        except Exception as error:
            _report(error, folder, rank)
            if isinstance(error, WorkerStalled) and 0 in error.ranks:
                os.kill(parent, signal.SIGURG)  # Rank 0 is stuck where it reads no report. Unhandled, this is ignored.
            return 1
    return 0


def _report(error: Exception, folder: Path, rank: int) -> None:
    """Leave the error for rank 0 to raise. Only one whose cause is not known comes with its traceback."""
    if isinstance(error, InputError):
        error = InputError(str(error))  # A subclass may not survive pickling.
    elif not isinstance(error, WorkerStalled):
        cause = f" {error}" if isinstance(error, TokenloomError) else f"\n{traceback.format_exc()}"
        error = TokenloomError(f"Worker {rank} failed:{cause}")
    partial = folder / f"partial-{rank}"
    partial.write_bytes(pickle.dumps(error))
    partial.replace(folder / f"error-{rank}")


if __name__ == "__main__":
    os._exit(_run_subprocess(Path(sys.argv[1]), *map(int, sys.argv[2:])))
