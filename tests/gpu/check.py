"""Check training and decoding on a GPU, within 9 minutes. docs/gpu.md says what each check asserts.

It runs from the checkout, and needs no network and only the package's own dependencies.
"""

import argparse
import asyncio
import fnmatch
import importlib.metadata
import importlib.util
import os
import re
import signal
import sys
import tempfile
import textwrap
import time
import tomllib
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

from isolation import Result, Worker

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks"))

import gpu as benchmark  # noqa: E402
from jobs import CORES  # noqa: E402

SECONDS = 525  # For everything. The rest of the 9 minutes is for ending the last process.
# For the checks that share the device, so that time is left for those that need it alone.
SHARED_SECONDS = {"cuda": 240, "cpu": 465}
# For one check, with its imports and numba's first compile. The CPU may be that of a busy CI machine.
CHECK_SECONDS = {"cuda": 150, "cpu": 300}
MAX_JOBS = 8
# The two policies are far apart, so that with few jobs the second finds numba's cache filled.
CASES = ["gpt", "imitation", "lstm", "sft", "dpo", "lora", "transformers", "experts", "cameras"]
NEEDS = dict.fromkeys(["transformers", "experts"], ("transformers",))


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    arguments: dict = field(default_factory=dict)
    needs: tuple = ()
    """The modules of extras that it is skipped without."""
    alone: bool = False
    """Whether it measures, and so needs a new process and an idle device."""
    optional: bool = False
    """Whether it may be skipped for lack of time. On the CPU it runs only if it is named."""


def all_checks(device):
    """The most telling come first."""

    def of_case(kind, case, optional=False):
        return Check(f"{kind}/{case}", f"training:{kind}", {"case": case}, NEEDS.get(case, ()), optional=optional)

    def of_run(name, run):
        # The figures of the CPU mean nothing, so there they are not worth a process each.
        return Check(f"speed/{name}", "gpu:measure", {"name": name}, run.needs, device == "cuda", run.optional)

    return [
        *(of_case("learn", case) for case in CASES),
        *(Check(f"decode/{dtype}", "decoding:graphed", {"dtype": dtype}) for dtype in ("bfloat16", "float32")),
        Check("decode/sampling", "decoding:sampling"),
        *(of_case("resume", case) for case in CASES),
        Check("resume/command", "training:resume_by_command"),
        of_case("workers", "gpt"),
        Check("recompute", "training:recompute"),
        of_case("learn", "compiled", optional=True),
        of_case("resume", "compiled", optional=True),
        Check("memory", "memory:estimate", alone=True),
        *(of_run(name, run) for name, run in benchmark.RUNS.items()),
    ]


class Session:
    """Runs checks, and prints each result as it comes."""

    def __init__(self, device, scratch, skips_optional):
        self.device, self.scratch, self.skips_optional = device, scratch, skips_optional
        self.start, self.limit, self.results = time.monotonic(), CHECK_SECONDS[device], {}
        path = [ROOT / "src", ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1"}
        self.environment |= {"TMPDIR": scratch, "OMP_NUM_THREADS": "1"}

    def elapsed(self):
        return time.monotonic() - self.start

    async def run_all(self, checks, jobs):
        shared = deque(check for check in checks if not check.alone)
        async with asyncio.TaskGroup() as group:
            for _ in range(jobs):
                group.create_task(self.run_queue(shared, SHARED_SECONDS[self.device]))
        for check in checks:
            if check.alone:
                await self.run_queue(deque([check]), SECONDS)

    async def run_queue(self, queue, deadline):
        async with Worker(self.environment) as worker:
            while queue:
                check, began = queue.popleft(), self.elapsed()
                self.results[check.name] = result = await self.run(worker, check, deadline - began)
                show(check.name, result, self.elapsed() - began)

    async def run(self, worker, check, seconds_left):
        if missing := [name for name in check.needs if not importlib.util.find_spec(name)]:
            return Result("skipped", f"it needs {' and '.join(missing)}")
        if check.optional and self.skips_optional:
            return Result("skipped", "on the CPU it runs only if CASES names it")
        result = Result("late", "No time was left to start it.")
        if seconds_left > 1:
            arguments = check.arguments | {"device": self.device, "folder": tempfile.mkdtemp(dir=self.scratch)}
            result = await worker.call(check.function, arguments, min(self.limit, seconds_left))
        if result.status != "late":
            return result
        if check.optional and seconds_left < self.limit:
            return Result("skipped", "the time ran out")
        return Result("failed", result.value)


def show(name, result, seconds):
    if result.status == "failed":
        status, text = "FAILED", "\n" + textwrap.indent(result.value, "    ")
    else:
        status, text = result.status, result.value["summary"] if isinstance(result.value, dict) else result.value
    print(f"{status:8}{name:28}{seconds:4.0f} s  {text}", flush=True)


def missing_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    names = [re.match(r"[\w.-]+", requirement)[0] for requirement in project["dependencies"]]
    return [name for name in names if not any(importlib.metadata.distributions(name=name))]


async def check_all(session, checks, options):
    """Returns the exit status."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # As after Ctrl-C, the workers are ended.
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    async with Worker(session.environment) as worker:
        status, machine = await worker.call("gpu:describe_machine", {"device": options.device}, session.limit)
    if status != "ok":
        return f"PyTorch cannot use the device:\n{machine}"
    if machine is None:
        return "PyTorch finds no CUDA GPU. To run the same checks at tiny sizes: make gpu-check DEVICE=cpu"
    print(machine["summary"], end="\n\n", flush=True)

    await session.run_all(checks, options.jobs)

    results = session.results
    speeds = {
        name.removeprefix("speed/"): result.value["speed"]
        for name, result in results.items()
        if name.startswith("speed/") and result.status == "ok"
    }
    if speeds:
        print(f"\n{benchmark.report(speeds, options.device, options.peak or machine['peak'])}")
    counts = Counter(result.status for result in results.values())
    print(
        f"\n{counts['ok']} ok, {counts['skipped']} skipped and {counts['failed']} failed in {session.elapsed():.0f} s."
    )
    failed = [name for name, result in results.items() if result.status == "failed"]
    return f"Failed: {' '.join(failed)}" if failed else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names or patterns of checks, such as 'learn/*' (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs them at tiny sizes")
    parser.add_argument("--jobs", type=int, default=min(CORES, MAX_JOBS), help="how many checks share the device")
    parser.add_argument("--peak", type=float, help="the GPU's dense bfloat16 TFLOP/s (default: by its name)")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    checks = all_checks(options.device)
    names = [check.name for check in checks]
    if unknown := [pattern for pattern in options.cases if not fnmatch.filter(names, pattern)]:
        parser.error(f"no check matches {unknown[0]}. Choose from: {' '.join(names)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if missing := missing_dependencies():
        return f"{sys.executable} lacks dependencies of tokenloom: {' '.join(missing)}"
    checks = [check for check in checks if any(fnmatch.fnmatch(check.name, each) for each in options.cases or ["*"])]
    with tempfile.TemporaryDirectory(prefix="tokenloom-gpu-check-", ignore_cleanup_errors=True) as scratch:
        session = Session(options.device, scratch, skips_optional=options.device == "cpu" and not options.cases)
        try:
            return asyncio.run(check_all(session, checks, options))
        except (KeyboardInterrupt, asyncio.CancelledError):
            return "Interrupted."


if __name__ == "__main__":
    sys.exit(main())
