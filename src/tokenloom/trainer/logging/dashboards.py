"""The built-in experiment trackers: TensorBoard and Weights & Biases (W&B)."""

import html
import os
import uuid
from pathlib import Path
from typing import Any

from tokenloom.config.train import TrainConfig
from tokenloom.core.settings import to_dict
from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder
from tokenloom.trainer.logging.launches import redone_steps


class TensorBoard:
    """Writes one TensorBoard event file for each launch, in the run's `tensorboard/` folder."""

    def start(self, config: TrainConfig, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(config.out or "", "tensorboard")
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

        folder = RunFolder(Path(config.out or ""))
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


def _scalars(metrics: dict[str, Any]) -> dict[str, float]:
    """The metrics that are numbers, without the step."""
    return {name: float(value) for name, value in metrics.items() if name != "step" and isinstance(value, int | float)}


def _samples_html(metrics: dict[str, Any]) -> str:
    """The generated samples as escaped HTML, which both W&B and TensorBoard's Markdown renderer display."""
    return "\n".join(
        f"<pre><b>{html.escape(sample['prompt'])}</b>{html.escape(sample['text'])}</pre>"
        for sample in metrics["samples"]
    )
