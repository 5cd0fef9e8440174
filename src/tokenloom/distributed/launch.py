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

from tokenloom.core.errors import InputError, TokenloomError, WorkerLost
from tokenloom.distributed.signals import end_with_parent, stop_requests

if TYPE_CHECKING:
    import torch

    from tokenloom.distributed.collectives import Collectives

_GRACE_SECONDS = 15  # Rank 0 gets this long to notice the death of a worker by itself.
_USER_ERROR, _LOST_CONTACT = 2, 3  # These are exit statuses.


@dataclass(frozen=True)
class LocalRank:
    """One worker's place in the launch. `folder` holds the rendezvous file and the workers' error reports."""

    folder: Path
    rank: int
    world_size: int
    processes: tuple[subprocess.Popen[bytes], ...] = ()  # Rank 0 holds those of the other ranks.

    def join(self, device: torch.device) -> contextlib.AbstractContextManager[Collectives]:
        """Join the process group. That blocks while any rank is missing, so rank 0 first sees that none is."""
        from tokenloom.distributed.process_group import local_group

        (self.folder / f"ready-{self.rank}").touch()
        while self.rank == 0 and len(list(self.folder.glob("ready-*"))) < self.world_size:
            if failure := self.failure():
                raise failure
            time.sleep(0.01)
        return local_group(self.folder / "rendezvous", self.rank, self.world_size, device)

    def failure(self) -> TokenloomError | None:
        """Why a subprocess ended, unless it only lost contact with another."""
        for rank, process in enumerate(self.processes, start=1):
            report, status = self.folder / f"error-{rank}", process.poll()
            if status == _USER_ERROR:
                return InputError(report.read_text(encoding="utf-8"))
            if status is not None and report.exists():
                return TokenloomError(f"Worker {rank} failed:\n{report.read_text(encoding='utf-8')}")
            if status not in (None, 0, _LOST_CONTACT):
                cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
                return TokenloomError(
                    f"Worker {rank} {cause}. If memory ran out, lower --workers. Run again to resume."
                )
        return None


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
        processes, done = [], threading.Event()
        for rank in range(1, world_size):
            command = [sys.executable, "-P", "-m", __name__, folder, str(rank), str(world_size), str(os.getpid())]
            processes.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL)))
            stack.callback(processes[-1].kill)
        stack.callback(done.set)
        leader = LocalRank(Path(folder), 0, world_size, tuple(processes))
        threading.Thread(target=_watch, args=(leader, done), daemon=True).start()
        try:
            yield leader
        except WorkerLost as lost:
            deadline = time.monotonic() + 5  # A worker closes its connections a moment before it ends.
            while not (failure := leader.failure()) and time.monotonic() < deadline:
                time.sleep(0.01)
            raise failure or lost from None


def _watch(leader: LocalRank, done: threading.Event) -> None:
    while not done.wait(0.5):
        if leader.failure() and not done.wait(_GRACE_SECONDS):
            from tokenloom.distributed.process_group import abort_collectives

            abort_collectives()
            return


def _run_subprocess(folder: Path, rank: int, world_size: int, parent: int) -> int:
    """Returns the exit status."""
    end_with_parent(parent)
    with stop_requests(quiet=True) as stop:
        try:
            sys.path[:], main = pickle.loads((folder / "job").read_bytes())
            pickle.loads(main)(LocalRank(folder, rank, world_size), stop)
        except (WorkerLost, KeyboardInterrupt):
            return _LOST_CONTACT
        except Exception as error:
            report = str(error) if isinstance(error, TokenloomError) else traceback.format_exc()
            (folder / f"error-{rank}").write_text(report, encoding="utf-8")
            return _USER_ERROR if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    os._exit(_run_subprocess(Path(sys.argv[1]), *map(int, sys.argv[2:])))
