"""Several workers on one machine. The caller is worker 0, and starts the others as helpers.

Run as a module, this file is a helper.
"""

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
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from tokenloom.core.errors import InputError, TokenloomError, WorkerLost
from tokenloom.distributed.signals import end_with_parent, stop_requests
from tokenloom.tasks.overrides import Overrides
from tokenloom.trainer.setup.resolve import Start

_GRACE_SECONDS = 15  # For worker 0 to notice a death by itself. Inside NCCL, it never would.


@dataclass(frozen=True)
class Helpers:
    """The running helpers. `folder` is private to them, and holds the rendezvous and their errors."""

    folder: Path
    processes: list[subprocess.Popen[bytes]]

    def wait_until_ready(self) -> None:
        """Joining a group blocks for as long as anyone is missing, so see first that nobody is."""
        while not all((self.folder / f"ready-{rank}").exists() for rank in range(1, len(self.processes) + 1)):
            if failure := self.failure():
                raise failure
            time.sleep(0.01)

    def failure(self) -> TokenloomError | None:
        """Why a helper ended, unless it only lost contact with another."""
        for rank, process in enumerate(self.processes, start=1):
            report, status = self.folder / f"error-{rank}", process.poll()
            if status == 2:
                return InputError(report.read_text(encoding="utf-8"))
            if status is not None and report.exists():
                return TokenloomError(f"Worker {rank} failed:\n{report.read_text(encoding='utf-8')}")
            if status not in (None, 0, 3):
                cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
                return TokenloomError(
                    f"Worker {rank} {cause}. If memory ran out, lower --workers. Run again to resume."
                )
        return None


@contextlib.contextmanager
def start_helpers(start: Start, parts: Overrides, size: int) -> Iterator[Helpers]:
    """Start workers 1 and up. They end with the block, and a failure of theirs is raised from it."""
    try:
        job = pickle.dumps((sys.path, cloudpickle.dumps((start, parts))))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"Your objects cannot be sent to other workers ({error}). Use workers = 1.") from error
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as name:
        helpers, done = Helpers(Path(name), []), threading.Event()
        (helpers.folder / "job").write_bytes(job)
        try:
            for rank in range(1, size):
                command = [sys.executable, "-P", "-m", __name__, name, str(rank), str(size), str(os.getpid())]
                helpers.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            threading.Thread(target=_watch, args=(helpers, done), daemon=True).start()
            yield helpers
        except WorkerLost as lost:
            deadline = time.monotonic() + 5  # A helper closes its connections a moment before it ends.
            while not (failure := helpers.failure()) and time.monotonic() < deadline:
                time.sleep(0.01)
            raise failure or lost from None
        finally:
            done.set()
            for process in helpers.processes:
                process.kill()
                process.wait()


def _watch(helpers: Helpers, done: threading.Event) -> None:
    while not done.wait(0.5):
        if (failure := helpers.failure()) and not done.wait(_GRACE_SECONDS):
            print(f"error: {failure}", file=sys.stderr, flush=True)
            os._exit(1)


def _help(folder: Path, rank: int, size: int, parent: int) -> int:
    """Returns the exit status: 2 for a user's mistake, and 3 for having lost another worker."""
    end_with_parent(parent)
    with stop_requests(quiet=True) as stop:
        try:
            sys.path[:], job = pickle.loads((folder / "job").read_bytes())
            from tokenloom.distributed.process_group import local_team
            from tokenloom.trainer.worker import work, worker_device

            start, parts = pickle.loads(job)
            device = worker_device(start.config.device, rank)
            (folder / f"ready-{rank}").touch()
            with local_team(folder / "rendezvous", rank, size, device) as collectives:
                work(start, parts, collectives, device, stop)
        except (WorkerLost, KeyboardInterrupt):
            return 3
        except Exception as error:
            report = str(error) if isinstance(error, TokenloomError) else traceback.format_exc()
            (folder / f"error-{rank}").write_text(report, encoding="utf-8")
            return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    os._exit(_help(Path(sys.argv[1]), *map(int, sys.argv[2:])))
