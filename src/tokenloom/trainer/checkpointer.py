"""When a run saves, and writing in the background while it goes on."""

import threading
import time
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tokenloom.checkpoint.format import scan
from tokenloom.checkpoint.retention import prune_checkpoints
from tokenloom.checkpoint.rules import Rule
from tokenloom.checkpoint.save import Snapshot
from tokenloom.checkpoint.tensors import copy_optimizer, copy_weights
from tokenloom.core.errors import TokenloomError
from tokenloom.core.settings import to_dict
from tokenloom.storage.atomic import sync
from tokenloom.trainer.context import TrainContext
from tokenloom.trainer.setup.resume import storable


class Saver:
    """All workers call `save` together. Worker 0 writes, one checkpoint at a time.

    An error in writing is raised at the next step, or on leaving the `with` block.
    """

    def __init__(self, context: TrainContext) -> None:
        self._context, self._config = context, context.config.checkpoint
        # A longer run goes on from where the decay began, so that step is always saved and kept.
        extendable = context.config.schedule.kind == "warmup_stable_decay"
        self._decay_start = context.schedule.decay_start if extendable else None
        self._saved_at = time.monotonic()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, KeyboardInterrupt):  # A second Ctrl-C does not wait.
            self._wait()

    def overdue(self) -> bool:
        """By this worker's clock."""
        if self._error:
            self._wait()
        return 0 < 60 * self._config.every_minutes <= time.monotonic() - self._saved_at

    def due(self, overdue: bool) -> bool:
        context, config = self._context, self._config
        periods = (
            config.every,
            config.keep_every,
            config.every_epochs * (context._task.steps_per_epoch or 0),
        )
        routine = overdue or any(period and context.step % period == 0 for period in periods)
        # Weights that give no finite gradient must not push the good ones out of the last few.
        routine = routine and not context._progress.skipped
        scored = "rollout_score" in context.metrics  # Any of these may turn out to be the best.
        return routine or scored or context.step in (self._decay_start, context._progress.best_step)

    def save(self) -> None:
        context, epoch = self._context, self._context._task.steps_per_epoch
        self._wait()  # Before the next copy, so that only one is ever in memory.
        tensors, values = copy_optimizer(context.model, context.optimizer)
        tensors = context._collectives.gather(tensors)
        self._saved_at = time.monotonic()
        if context.rank:
            return
        snapshot = Snapshot(
            step=context.step,
            weights=copy_weights(context.model),
            parameters=sum(p.numel() for p in context.model.parameters()),
            settings=context.config.model,
            tokenizer=context.tokenizer,
            optimizer=(tensors, values),
            epoch=context.step / epoch if epoch else None,
            metrics={name: value for name, value in context.metrics.items() if isinstance(value, float)},
            extra={"config": to_dict(storable(context.config)), "progress": asdict(context._progress)}
            | context._identity,
            more=self._more,
            reference=context._reference,
        )
        trained = [name for name, _ in context.model.named_parameters()]
        self._thread = threading.Thread(target=self._write, args=(snapshot, trained), daemon=True)
        self._thread.start()

    def _more(self, folder: Path) -> dict[str, Any]:
        processor, lora = self._context._task.processor, self._context._lora
        return {"policy": processor.write(folder)} if processor else {"lora": lora} if lora else {}

    def _write(self, snapshot: Snapshot, trained: list[str]) -> None:
        folder, config = self._context._folder, self._config
        try:
            if not all(snapshot.weights[name].isfinite().all() for name in trained if name in snapshot.weights):
                raise TokenloomError(
                    f"The weights are not finite at step {snapshot.step}, so they were not saved. The last good "
                    "checkpoint is kept. Branch from it with --resume-from and a lower --optimizer.lr."
                )
            sync(folder.metrics)  # So that no checkpoint outlives the lines that led to it.
            snapshot.write(folder.checkpoints)
            if config.keep:
                rules = [
                    "best",
                    "best:rollout_score:max",
                    config.resume,
                    config.test,
                    config.deploy,
                    *self._rewind_rules(),
                ]
                prune_checkpoints(folder.checkpoints, config.keep, keep_every=config.keep_every, rules=rules)
        except Exception as error:
            self._error = error

    def _rewind_rules(self) -> list[str]:
        """What a longer run would need: where the decay began, and the best up to there."""
        if self._decay_start is None:
            return []
        earlier = [c for c in scan(self._context._folder.checkpoints)[0] if c.step <= self._decay_start]
        return [f"step:{self._decay_start}", *(f"step:{c.step}" for c in Rule("best").rank(earlier)[:1])]

    def _wait(self) -> None:
        if self._thread:
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error
