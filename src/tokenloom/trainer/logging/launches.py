"""The log of a run's launches. It is kept apart from metrics.jsonl, which a restart must not change."""

import datetime
import json

from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder, read_log

_TAIL_BYTES = 1 << 20


def record_launch(folder: RunFolder, step: int, workers: int, device: str) -> None:
    """Note that training goes on after `step`. Call it before the later lines of metrics.jsonl are cut."""
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    launch = {"time": time, "step": step, "reached": _last_step(folder), "workers": workers, "device": device}
    earlier = [line for line, _ in read_log(folder.launches)]
    write_text(folder.launches, "".join(f"{json.dumps(line)}\n" for line in [*earlier, launch]))


def redone_steps(folder: RunFolder) -> int:
    """How many steps kills and rewinds have taken back, over all launches."""
    return sum(max(0, line.get("reached", 0) - line["step"]) for line, _ in read_log(folder.launches))


def _last_step(folder: RunFolder) -> int:
    size = folder.metrics.stat().st_size if folder.metrics.exists() else 0
    return max((line["step"] for line, _ in read_log(folder.metrics, max(0, size - _TAIL_BYTES))), default=0)
