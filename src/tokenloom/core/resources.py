"""What this process may use of the machine."""

import os
from pathlib import Path

from tokenloom.core.arithmetic import ceil_div


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup("cpu.max")
    return min(cores, ceil_div(*quota)) if len(quota) == 2 else cores


def total_memory() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")
    return min([total, *_cgroup("memory.max")])


def _cgroup(name: str) -> list[int]:
    """A container's limit. It is lower than what the machine itself reports."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # No such file, or "max" for no limit.
        return []
