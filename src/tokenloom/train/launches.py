"""The record of a run's launches. It is apart from metrics.jsonl, which a break in the run must not change."""

import contextlib
import datetime
import json

from tokenloom.core.files import write_text
from tokenloom.train.folder import RunFolder

_TAIL_BYTES = 1 << 20


def record_launch(folder: RunFolder, step: int, workers: int, device: str) -> None:
    """Note that training goes on after `step`. Call it before the later lines of metrics.jsonl are cut."""
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    launch = {"time": time, "step": step, "reached": _last_step(folder), "workers": workers, "device": device}
    write_text(folder.launches, "".join(f"{line}\n" for line in [*_lines(folder), json.dumps(launch)]))


def redone_steps(folder: RunFolder) -> int:
    """How many steps kills and rewinds have taken back, over all launches."""
    total = 0
    for line in _lines(folder):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            launch = json.loads(line)
            total += max(0, launch["reached"] - launch["step"])
    return total


def _lines(folder: RunFolder) -> list[str]:
    return folder.launches.read_text("utf-8", "replace").splitlines() if folder.launches.exists() else []


def _last_step(folder: RunFolder) -> int:
    with contextlib.suppress(FileNotFoundError), folder.metrics.open("rb") as file:
        file.seek(max(0, folder.metrics.stat().st_size - _TAIL_BYTES))
        for line in reversed(file.readlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return int(json.loads(line)["step"])
    return 0
