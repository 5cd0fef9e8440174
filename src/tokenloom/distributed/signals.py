"""Graceful stops, as on preemption. A signal only sets a flag, and the loop then finishes its step and saves."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextlib.contextmanager
def stop_requests(quiet: bool = False) -> Iterator[threading.Event]:
    """An event that SIGTERM, SIGUSR1 and Ctrl-C set. A second Ctrl-C raises `KeyboardInterrupt`."""
    requested, pressed = threading.Event(), False

    def handle(number: int, frame: object) -> None:
        nonlocal pressed
        if number == signal.SIGINT:
            if pressed:
                raise KeyboardInterrupt
            pressed = True
        if not quiet and not requested.is_set():
            # This avoids logging, whose lock the interrupted code may hold.
            os.write(2, b"\nFinishing this step and saving. A second Ctrl-C leaves at once.\n")
        requested.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only that one may handle signals.
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield requested


def end_with_parent(parent: int) -> None:
    """End this process when `parent` does, even by SIGKILL, so that no orphan holds a GPU or the lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
