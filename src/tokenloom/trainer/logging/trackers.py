"""Experiment trackers, which also get the metrics. Nothing that a tracker does can stop a run."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from tokenloom.config.train import TrackingConfig, TrainConfig
from tokenloom.core.errors import import_extra
from tokenloom.trainer.logging.dashboards import TensorBoard, WeightsAndBiases

log = logging.getLogger(__name__)


class Tracker(Protocol):
    """Receives a run's metrics, on rank 0. An error in it is a warning, given once, and training goes on."""

    def start(self, config: TrainConfig, step: int) -> None:
        """A launch goes on after `step`, with these resolved settings. What was logged for later steps is void."""

    def log(self, metrics: dict[str, Any]) -> None:
        """A step's line of metrics.jsonl, as a copy of the tracker's own."""

    def close(self) -> None:
        """The launch has ended, for whatever reason."""


def check_extras(config: TrackingConfig) -> None:
    """Name a missing package before any work is done."""
    for name in _built_in(config):
        import_extra(name, "track", f"tracking.{name}")


@contextlib.contextmanager
def tracking(config: TrainConfig, step: int, own: Sequence[Tracker]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function to call with each step's metrics. A tracker that cannot start is left out."""
    warned: set[int] = set()

    def attempt(tracker: Tracker, method: str, *arguments: Any) -> bool:
        try:
            getattr(tracker, method)(*arguments)
        except (Exception, SystemExit) as error:
            if id(tracker) not in warned:
                warned.add(id(tracker))
                log.warning(f"The tracker {type(tracker).__name__} failed to {method}: {error!r}. Training goes on.")
            return False
        return True

    def track(metrics: dict[str, Any]) -> None:
        for tracker in started:
            attempt(tracker, "log", copy.deepcopy(metrics))

    trackers = [*_built_in(config.tracking).values(), *own]
    started = [tracker for tracker in trackers if attempt(tracker, "start", config, step)]
    try:
        yield track
    finally:
        for tracker in started:
            attempt(tracker, "close")


def _built_in(config: TrackingConfig) -> dict[str, Tracker]:
    """Those that the settings ask for, by the name of their package."""
    trackers: dict[str, Tracker] = {"tensorboard": TensorBoard(), "wandb": WeightsAndBiases()}
    return {name: tracker for name, tracker in trackers.items() if getattr(config, name) not in (False, "off")}
