"""The built-in trackers: TensorBoard, and Weights & Biases."""

import html
import os
import time
import uuid
from pathlib import Path
from typing import Any

from tokenloom.config.train import TrainConfig
from tokenloom.core.settings import to_dict
from tokenloom.storage.atomic import write_text
from tokenloom.storage.run_folder import RunFolder
from tokenloom.trainer.logging.launches import redone_steps


class TensorBoard:
    """One event file for each launch. It is not buffered, so a kill leaves no gap in the curve."""

    def start(self, config: TrainConfig, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = Path(config.out or "", "tensorboard")
        folder.mkdir(exist_ok=True)
        number = len(list(folder.iterdir()))  # TensorBoard reads in the order of names, and clocks may differ.
        self._writer = RecordWriter((folder / f"events.out.tfevents.{number:06d}").open("xb", buffering=0))
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # Voids this step and later ones.

    def log(self, metrics: dict[str, Any]) -> None:
        values: list[dict[str, Any]] = [{"tag": k, "simple_value": v} for k, v in _numbers(metrics).items()]
        if "samples" in metrics:
            text = {"dtype": "DT_STRING", "string_val": [_samples(metrics).encode(errors="replace")]}
            values.append({"tag": "samples", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}})
        self._write(step=metrics["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    """One W&B run for all launches, by an id that is kept in the run's folder."""

    def start(self, config: TrainConfig, step: int) -> None:
        import wandb

        folder, online = RunFolder(Path(config.out or "")), config.tracking.wandb == "online"
        if not online:  # W&B would report its own errors over the network even so.
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        identity = folder.path / "wandb" / "id"
        if not identity.exists():
            write_text(identity, uuid.uuid4().hex[:16])
        # W&B drops a row unless its number is above all before it. So rows are numbered by the steps
        # ever taken, redone ones included, and the charts have our own step as their axis.
        self._redone = redone_steps(folder)
        self._run = wandb.init(
            id=identity.read_text(encoding="utf-8").strip(),
            name=folder.path.name,
            project=config.tracking.project or os.environ.get("WANDB_PROJECT", "tokenloom"),
            dir=folder.path,
            config=to_dict(config),
            allow_val_change=True,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="create_new",  # A W&B run of the caller's own is left alone.
            settings=wandb.Settings(
                console="off", silent=not online, x_disable_stats=not online, x_disable_meta=not online
            ),
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, metrics: dict[str, Any]) -> None:
        import wandb

        samples = {"samples": wandb.Html(_samples(metrics))} if "samples" in metrics else {}
        step = metrics["step"]
        self._run.log({"step": step, **_numbers(metrics), **samples}, step=step + self._redone, commit=True)

    def close(self) -> None:
        self._run.finish()


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if name != "step" and isinstance(value, int | float)}


def _samples(metrics: dict[str, Any]) -> str:
    """As HTML, which TensorBoard's Markdown passes through as well."""
    return "\n".join(
        f"<pre><b>{html.escape(each['prompt'])}</b>{html.escape(each['text'])}</pre>" for each in metrics["samples"]
    )
