"""What this process may use of the machine."""

import contextlib
import ctypes
import functools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from tokenloom.core.arithmetic import ceil_div

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Parameters of `mallopt`.
_NO_MEMORY = re.compile("out of memory|not enough memory|can(no|')t allocate memory|bad_alloc", re.IGNORECASE)


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup("cpu.max")
    return min(cores, ceil_div(*quota)) if len(quota) == 2 else cores


def total_memory() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")
    return min([total, *_cgroup("memory.max")])


def is_onednn_faster() -> bool:
    """Whether oneDNN's float32 matmuls beat those of MKL, which PyTorch calls. MKL leaves AVX-512 unused on AMD."""
    return {"AuthenticAMD", "avx512f"} <= _cpu_description()


def cpu_has_fast_bfloat16() -> bool:
    """Intel's bfloat16 matmuls are faster than its float32 ones only with AMX, and AMD's from Zen 4 on."""
    return ("avx512_bf16" if "AuthenticAMD" in _cpu_description() else "amx_bf16") in _cpu_description()


@functools.cache
def _cpu_description() -> set[str]:
    """The words of what Linux says of the first core. There are none on another system."""
    with contextlib.suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    return set()


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator, gloo and NCCL raise a RuntimeError for it, which only its words tell from others."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc keep what a loop frees. It would hand that back, and the next turn would fault every page in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_TRIM_THRESHOLD, (1 << 31) - 1)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        release_freed_memory()


def release_freed_memory() -> None:
    """Have glibc hand back what a finished stage has freed, before other processes start beside this one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cgroup(name: str) -> list[int]:
    """A container's limit. It is lower than what the machine itself reports."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # No such file, or "max" for no limit.
        return []
