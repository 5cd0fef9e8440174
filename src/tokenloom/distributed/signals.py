"""Graceful stops, as on preemption. A signal only sets a flag, and the loop then finishes its step and saves."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def stop_requests(quiet: bool = False, torchrun: bool = False) -> Iterator[threading.Event]:
    """An event that SIGTERM, SIGUSR1 and Ctrl-C set. A second Ctrl-C raises `KeyboardInterrupt`.

    torchrun passes the first Ctrl-C on to its workers as SIGINT, and the second as SIGTERM.
    """
    requested, pressed = threading.Event(), False

    def handle(number: int, frame: object) -> None:
        nonlocal pressed
        if pressed and (number == signal.SIGINT or (torchrun and number == signal.SIGTERM)):
            raise KeyboardInterrupt
        pressed |= number == signal.SIGINT
        if not quiet and not requested.is_set():
            # This avoids logging, whose lock the interrupted code may hold.
            way_out = b" A second Ctrl-C leaves at once." if pressed else b""
            os.write(2, b"\nFinishing this step and saving." + way_out + b"\n")
        requested.set()

    with handling(STOP_SIGNALS, handle):
        yield requested


def exiting_on_preemption(status: int | None = None) -> contextlib.AbstractContextManager[None]:
    """While there is no step to finish, SIGTERM and SIGUSR1 unwind the program, and end it with `status`."""

    def handle(number: int, frame: object) -> None:
        os.write(2, b"\nStopped. The same command goes on from here.\n")
        raise SystemExit(status or 128 + number)

    return handling([number for number in STOP_SIGNALS if number != signal.SIGINT], handle)


@contextlib.contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only that one may handle signals.
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def blocking_stop_signals() -> Iterator[None]:
    """A process that starts in this block inherits the mask, so a stop signal waits until it is ready for one."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def unblock_stop_signals() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def describe_death(process: str, status: int, setting: str) -> str:
    """One line on a process that ended unasked. `setting` is the flag for the number of such processes."""
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    # The kernel's out-of-memory killer sends SIGKILL, and no other signal.
    hint = f" If memory ran out, lower {setting}." if cause.endswith("SIGKILL") else ""
    return f"{process} {cause}.{hint} Run again to resume."


def end_with_parent(parent: int) -> None:
    """End this process when `parent` does, even by SIGKILL, so that no orphan holds a GPU or the lock."""
    if sys.platform == "linux":  # The kernel can also end a frozen process, whose threads do not run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
