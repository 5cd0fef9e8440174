"""Asynchronous checkpointing: when a run saves, and writing in the background while it trains on."""

import threading
import time
from dataclasses import asdict
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tokenloom.checkpoint.format import scan
from tokenloom.checkpoint.mirror.background import BackgroundUpload
from tokenloom.checkpoint.retention import prune_checkpoints
from tokenloom.checkpoint.rules import Rule
from tokenloom.checkpoint.save import Snapshot
from tokenloom.checkpoint.tensors import copy_weights
from tokenloom.checkpoint.trainer_state import TrainerState, trainer_state
from tokenloom.config.stored import storable
from tokenloom.core.errors import TokenloomError
from tokenloom.core.settings import to_dict
from tokenloom.storage.atomic import sync
from tokenloom.trainer.setup.memory import MAX_SNAPSHOT_ON_CPU
from tokenloom.trainer.state import WorkerState


class Checkpointer:
    """All workers call `save` together. Rank 0 writes, one checkpoint at a time.

    A large model on a CPU is written from where it lies while training waits, since a copy would save little time.
    An error in writing is raised at the next step, or on leaving the `with` block. Leaving it completes the mirror.
    """

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._config = state.resolved.checkpoint
        schedule = state.context.schedule
        # A longer run goes on from where the decay began, so that step is always saved and kept.
        self._decay_start = schedule.decay_start if schedule.config.kind == "warmup_stable_decay" else None
        self._saved_at = time.monotonic()
        trained = sum(p.numel() for p in state.context.model.parameters() if p.requires_grad)
        # A user's own tensors may be views of one another, which safetensors takes only as copies.
        is_ours = state.task.overrides.model is None and state.task.overrides.optimizer is None
        self._in_place = is_ours and state.context.device.type == "cpu" and trained > MAX_SNAPSHOT_ON_CPU
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._upload: BackgroundUpload | None = None

    def __enter__(self) -> Self:
        run = self._state.run
        if self._config.mirror and self._state.context.rank == 0:
            self._upload = BackgroundUpload(run.folder, self._config, run.damaged_copies, self._rules)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt):  # A second Ctrl-C does not wait.
                if self._thread:
                    self._thread.join()
                if self._upload:  # Even if the last checkpoint could not be written, the earlier ones go there.
                    self._upload.finish()
                self._wait()
        finally:
            if self._upload:
                self._upload.close()

    def overdue(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed by this worker's clock."""
        if self._error:
            self._wait()
        return 0 < 60 * self._config.every_minutes <= time.monotonic() - self._saved_at

    def due(self, overdue: bool) -> bool:
        state, config, step = self._state, self._config, self._state.context.step
        periods = config.every, config.keep_every, config.every_epochs * state.resolved.steps_per_epoch
        routine = overdue or any(period and step % period == 0 for period in periods)
        # Weights that give no finite gradient must not push the good ones out of the last few.
        routine = routine and not state.progress.skipped
        scored = any(name in state.context.metrics for name in state.task.scores)  # It may turn out to be the best.
        return routine or scored or step in (self._decay_start, state.progress.best_step)

    def save(self) -> None:
        state = self._state
        context = self._state.context
        epoch = self._state.resolved.steps_per_epoch
        self._wait()  # This comes before the next snapshot, so that only one is ever in memory.
        tensors, values = state.parallel.gather_optimizer(share=self._in_place)
        self._saved_at = time.monotonic()
        if context.rank:
            return
        snapshot = Snapshot(
            step=context.step,
            weights=copy_weights(context.model, share=self._in_place),
            parameters=sum(p.numel() for p in context.model.parameters()),
            settings=context.config.model,
            tokenizer=context.tokenizer,
            optimizer=(tensors, values),
            epoch=context.step / epoch if epoch else None,
            metrics={name: value for name, value in context.metrics.items() if isinstance(value, float)},
            extra=asdict(
                TrainerState(to_dict(storable(context.config)), state.progress, state.data, state.environment)
            ),
            save_assets=self._save_assets,
            task_state=state.training.state,
        )
        trained = [name for name, _ in context.model.named_parameters()]
        self._thread = threading.Thread(target=self._write, args=(snapshot, trained), daemon=True)
        self._thread.start()
        if self._in_place:
            self._thread.join()

    def _save_assets(self, folder: Path) -> dict[str, Any]:
        state = self._state
        entries = {"lora": state.run.lora and asdict(state.run.lora), "changed_class": state.changed_class}
        return state.task.save_assets(folder) | {name: entry for name, entry in entries.items() if entry}

    def _write(self, snapshot: Snapshot, trained: list[str]) -> None:
        folder, config = self._state.run.folder, self._config
        try:
            if not all(snapshot.weights[name].isfinite().all() for name in trained if name in snapshot.weights):
                raise TokenloomError(
                    f"The weights are not finite at step {snapshot.step}, so they were not saved. The last good "
                    "checkpoint is kept. Branch from it with --resume-from and a lower --optimizer.lr."
                )
            sync(folder.metrics)  # No checkpoint may outlive the metrics that led to it.
            snapshot.write(folder.checkpoints)
            if config.keep:
                prune_checkpoints(folder.checkpoints, config.keep, keep_every=config.keep_every, rules=self._rules())
        except Exception as error:
            self._error = error
        if self._upload:
            self._upload.notify()

    def _rules(self) -> list[str]:
        """The rules whose checkpoints are kept."""
        config = self._config
        best = ["best", *(f"best:{name}:max" for name in self._state.task.scores)]
        return [*best, config.resume, config.test, config.deploy, *self._milestone_rules(), *self._rewind_rules()]

    def _milestone_rules(self) -> list[str]:
        """What `checkpoint.keep_every` has kept stays, even if a later launch has another value, or none."""
        rules = []
        for checkpoint in scan(self._state.run.folder.checkpoints)[0]:
            saved = trainer_state(checkpoint)
            every = saved.config.get("checkpoint", {}).get("keep_every") if saved else 0
            if every and every != self._config.keep_every and checkpoint.step % every == 0:
                rules.append(f"step:{checkpoint.step}")
        return rules

    def _rewind_rules(self) -> list[str]:
        """What a longer run would need: where the decay began, and the best up to there."""
        if self._decay_start is None:
            return []
        earlier = [c for c in scan(self._state.run.folder.checkpoints)[0] if c.step <= self._decay_start]
        return [f"step:{self._decay_start}", *(f"step:{c.step}" for c in Rule("best").rank(earlier)[:1])]

    def _wait(self) -> None:
        if self._thread:
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error
