"""Calls in other processes, each with a deadline. Run as a script, this file is one of those processes.

Importing PyTorch takes longer than most checks, so a process serves one call after another. It is replaced after any
failure, which may have left its CUDA context unusable. None is forked, since CUDA does not survive that.
"""

import asyncio
import contextlib
import faulthandler
import json
import os
import pkgutil
import signal
import sys
import tempfile
import traceback
from asyncio.subprocess import PIPE
from typing import Any, NamedTuple
from unittest import SkipTest

GRACE = 2  # The seconds that a process gets to show where it hangs, and then to die.
SHOWN_LINES = 25


class Result(NamedTuple):
    status: str
    """ok, skipped, failed, or late."""
    value: Any
    """What the function returned, the reason for the skip, or the end of the failure's output."""


class Worker:
    """A process that is started when it is needed. Leaving the `async with` block ends it and all that it started."""

    def __init__(self, environment):
        self._environment, self._process = environment, None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._stop()

    async def call(self, function, arguments, seconds):
        """Call a function, which is named as `module:function`."""
        if not self._process:
            await self._start()
        self._log.seek(0)  # The process shares this position.
        self._log.truncate()
        clock = asyncio.get_running_loop().time
        deadline, process = clock() + seconds, self._process
        process.stdin.write(json.dumps([function, arguments, seconds]).encode() + b"\n")
        with contextlib.suppress(TimeoutError):
            if line := await asyncio.wait_for(process.stdout.readline(), seconds + GRACE):
                return Result(*json.loads(line))
        is_late = clock() >= deadline
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        await self._stop()
        if is_late:
            return Result("late", "\n".join([*_excerpt(lines), f"It did not end within {seconds:.0f} s."]))
        return Result("failed", "\n".join(_excerpt(lines)) or f"The process ended with status {process.returncode}.")

    async def _start(self):
        # Output goes to a file, because the compiler's helper processes would hold a pipe open.
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-u",
            __file__,
            stdin=PIPE,
            stdout=PIPE,
            stderr=self._log,
            env=self._environment,
            process_group=0,
        )

    async def _stop(self):
        process, self._process = self._process, None
        if process:
            self._log.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):  # A process that is stuck in the driver does not die.
                await asyncio.wait_for(process.wait(), GRACE)


def _excerpt(lines):
    """The end of the output. faulthandler lists the innermost frame first, so of its last stack it is the start."""
    stacks = [number for number, line in enumerate(lines) if line.endswith("(most recent call first):")]
    if not stacks:
        return lines[-SHOWN_LINES:]
    causes = [line for line in lines if line.startswith("Fatal Python error")]
    return causes + lines[stacks[-1] :][:SHOWN_LINES]


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    for line in sys.stdin:
        function, arguments, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            result = Result("ok", pkgutil.resolve_name(function)(**arguments))
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # A kernel's error comes late, and must not be blamed on the next call.
        except SkipTest as reason:
            result = Result("skipped", str(reason))
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # An orderly exit may wait for a thread or for the device.
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
