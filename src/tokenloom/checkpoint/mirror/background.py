"""Uploading in a thread, so that neither a slow link nor an outage holds up training."""

import logging
import shlex
import threading
import time
from collections.abc import Callable, Sequence

from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.mirror.upload import Outdated, Uploader
from tokenloom.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_REMINDER_SECONDS = 600
_LAST_ATTEMPTS = 3


class BackgroundUpload:
    """There is no queue: each update starts from what the run folder holds then, so work cannot pile up."""

    def __init__(
        self, folder: RunFolder, config: CheckpointConfig, damaged: frozenset[str], rules: Callable[[], Sequence[str]]
    ) -> None:
        self._uploader = Uploader(folder, config, damaged)
        self._url = config.mirror
        self._folder = folder
        self._wait_seconds = config.mirror_wait_seconds
        self._rules = rules
        self._changed = threading.Condition()
        self._saves = 0  # The checkpoints that the trainer has announced.
        self._closing = self._cancelled = self._complete = False
        self._error: Exception | None = None
        self._warned_at = 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """There is a new checkpoint."""
        with self._changed:
            self._saves += 1
            self._changed.notify()

    def finish(self) -> None:
        """Wait up to `checkpoint.mirror_wait_seconds` for the mirror to be complete, and say whether it is."""
        log.info("Completing the mirror %s, for up to %g s.", self._url, self._wait_seconds)
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(min(self._wait_seconds, threading.TIMEOUT_MAX))
        step = self._uploader.step
        if not self._complete:
            cause = self._error or "the time ran out, which --checkpoint.mirror-wait-seconds sets"
            held = "No checkpoint is known to be there" if step is None else f"It was last seen at step {step:,}"
            log.warning(
                f"The mirror {self._url} is NOT complete: {str(cause).rstrip('.')}. {held}. Keep {self._folder.path}, "
                f"and complete the mirror with: tokenloom train --out {shlex.quote(str(self._folder.path))}"
            )
        elif self._uploader.is_behind:
            log.warning("The mirror %s is further than this run folder, and was left as it is.", self._url)
        elif step is not None:
            log.info(f"The mirror holds step {step:,}.")

    def close(self) -> None:
        """Stop before the next file."""
        with self._changed:
            self._cancelled = True
            self._changed.notify()

    def _work(self) -> None:
        pause, attempts = _FIRST_PAUSE_SECONDS, _LAST_ATTEMPTS
        while attempts and not self._cancelled:
            is_last, saves = self._closing, self._saves
            try:
                has_more = self._update(saves)
            except Outdated:
                time.sleep(_FIRST_PAUSE_SECONDS / 20)
                continue
            except Exception as error:  # Nothing that befalls the mirror may end the run.
                self._report(error)
                if is_last:
                    attempts -= 1
                    time.sleep(_FIRST_PAUSE_SECONDS if attempts else 0)
                else:
                    self._wait(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            if self._error:
                log.info("The mirror %s works again.", self._url)
            self._error, pause, attempts = None, _FIRST_PAUSE_SECONDS, _LAST_ATTEMPTS
            if not has_more:
                self._wait(None, saves)
                if self._closing and saves == self._saves:
                    self._complete = True
                    return

    def _update(self, saves: int) -> bool:
        # Once time is short, an older checkpoint gives way to the last one.
        return self._uploader.update(self._rules, lambda: self._cancelled or (self._closing and saves != self._saves))

    def _wait(self, seconds: float | None, saves: int | None = None) -> None:
        """Until the launch ends, the `seconds` pass, or the trainer has saved more than `saves` checkpoints."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closing or self._cancelled or saves not in (None, self._saves), seconds
            )

    def _report(self, error: Exception) -> None:
        is_news = self._error is None or time.monotonic() - self._warned_at > _REMINDER_SECONDS
        if is_news and not self._closing and not self._cancelled:
            self._warned_at = time.monotonic()
            cause = str(error).rstrip(".")
            log.warning("The mirror %s was not updated: %s. Training goes on, and it is tried again.", self._url, cause)
        self._error = error
