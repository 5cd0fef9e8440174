"""The restart log, launches.jsonl, which has one line for each launch that trained.

It is kept apart from metrics.jsonl, whose lines must not depend on when a run was interrupted.
"""

import contextlib
import datetime
import json
from collections.abc import Callable
from time import monotonic

from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder, read_log

_TAIL_BYTES = 1 << 20


def record_launch(folder: RunFolder, step: int, workers: int, device: str) -> Callable[[], None]:
    """Log that training continues after `step`. Call this before metrics.jsonl is truncated to that step.

    Call the returned function when the launch ends. It adds the launch's wall time to the line, as `seconds`.
    """
    started = monotonic()
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    launch = {"time": time, "step": step, "reached": _last_step(folder), "workers": workers, "device": device}
    earlier = "".join(f"{json.dumps(line)}\n" for line, _ in read_log(folder.launches))
    write_text(folder.launches, f"{earlier}{json.dumps(launch)}\n")

    def record_wall_time() -> None:
        launch["seconds"] = round(monotonic() - started, 1)
        with contextlib.suppress(OSError):  # On a full disk, this must not hide the error that ended the launch.
            write_text(folder.launches, f"{earlier}{json.dumps(launch)}\n")

    return record_wall_time


def redone_steps(folder: RunFolder) -> int:
    """The number of steps that had to be redone after a kill or a rewind, over all launches."""
    return sum(max(0, line.get("reached", 0) - line["step"]) for line, _ in read_log(folder.launches))


def _last_step(folder: RunFolder) -> int:
    """The last step in metrics.jsonl. Only the end of the file is read, since it may be large."""
    size = folder.metrics.stat().st_size if folder.metrics.exists() else 0
    return max((line["step"] for line, _ in read_log(folder.metrics, max(0, size - _TAIL_BYTES))), default=0)
