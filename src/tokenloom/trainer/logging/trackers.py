"""Experiment trackers: TensorBoard, Weights & Biases (W&B) and a user's own. No tracker can stop a run."""

import contextlib
import copy
import html
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from tokenloom.config.train import TrackingConfig, TrainConfig
from tokenloom.core.errors import import_extra
from tokenloom.core.settings import to_dict
from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder
from tokenloom.trainer.logging.launches import redone_steps

log = logging.getLogger(__name__)


class Tracker(Protocol):
    """Receives a run's metrics, on rank 0. An error in it is a warning, given once, and training goes on."""

    def start(self, config: TrainConfig, step: int) -> None:
        """A launch goes on after `step`, with these resolved settings. What was logged for later steps is void."""

    def log(self, metrics: dict[str, Any]) -> None:
        """A step's line of metrics.jsonl, as a copy that the tracker may change."""

    def close(self) -> None:
        """The launch has ended, for whatever reason."""


class TensorBoard:
    """Writes one TensorBoard event file for each launch, in the run's `tensorboard/` folder."""

    def start(self, config: TrainConfig, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        assert config.out
        folder = Path(config.out, "tensorboard")
        earlier = sorted(folder.glob("events.out.tfevents.*"))
        self._writer: Any = SummaryWriter(folder, purge_step=step + 1)  # Hides the steps that will be redone.
        # TensorBoard reads files in the order of their names, and SummaryWriter names them by the clock. If this
        # machine's clock is behind the last one's, the earlier files get numbers, which sort before any time.
        if max(folder.glob("events.out.tfevents.*")) in earlier:
            for number, path in enumerate(earlier):
                path.rename(folder / f"events.out.tfevents.{number:06d}")

    def log(self, metrics: dict[str, Any]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        for name, value in _scalars(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])
        if "samples" in metrics:
            # `add_text` would append "/text_summary" to the tag, and so split the samples of an older run in two.
            summary = text_pb("samples", _samples_html(metrics).encode(errors="replace"))
            self._writer.file_writer.add_summary(summary, metrics["step"])
        self._writer.flush()  # A kill must not lose a step that the next checkpoint covers.

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Logs every launch to the same W&B run, whose id is kept in the run's `wandb/` folder."""

    def start(self, config: TrainConfig, step: int) -> None:
        import wandb

        assert config.out
        folder = RunFolder(Path(config.out))
        online = config.tracking.wandb == "online"
        if not online:  # Even in offline mode, W&B would send its own error reports over the network.
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        id_file = folder.path / "wandb" / "id"
        if not id_file.exists():
            write_text(id_file, uuid.uuid4().hex[:16])
        # W&B drops a row unless its step is higher than every earlier one. So W&B's step counts all steps ever taken,
        # redone ones included, and the charts use our own `step` as their x axis.
        self._redone_steps = redone_steps(folder)
        self._run = wandb.init(
            id=id_file.read_text(encoding="utf-8").strip(),
            name=folder.path.name,
            project=config.tracking.project or os.environ.get("WANDB_PROJECT", "tokenloom"),
            dir=folder.path,
            config=to_dict(config),
            allow_val_change=True,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="create_new",  # This leaves alone any W&B run that the caller has open.
            settings=wandb.Settings(
                console="off", silent=not online, x_disable_stats=not online, x_disable_meta=not online
            ),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, metrics: dict[str, Any]) -> None:
        import wandb

        samples = {"samples": wandb.Html(_samples_html(metrics))} if "samples" in metrics else {}
        step = metrics["step"]
        row = {"step": step, **_scalars(metrics), **samples}
        self._run.log(row, step=step + self._redone_steps, commit=True)

    def close(self) -> None:
        self._run.finish()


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
    """The trackers that the settings ask for, by the name of their package."""
    trackers: dict[str, Tracker] = {"tensorboard": TensorBoard(), "wandb": WeightsAndBiases()}
    return {name: tracker for name, tracker in trackers.items() if getattr(config, name) not in (False, "off")}


def _scalars(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics that are numbers, without the step."""
    return {name: float(value) for name, value in metrics.items() if name != "step" and isinstance(value, int | float)}


def _samples_html(metrics: dict[str, Any]) -> str:
    """The generated samples as escaped HTML, which both W&B and TensorBoard's Markdown renderer display."""
    return "\n".join(
        f"<pre><b>{html.escape(sample['prompt'])}</b>{html.escape(sample['text'])}</pre>"
        for sample in metrics["samples"]
    )
