"""Refusing a run that will not fit in memory, and the settings that would make it fit."""

import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.config.resolved import resolve_batching
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError
from tokenloom.core.resume_rules import OnResume, on_resume
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import get_family, is_transformer, resolve_model
from tokenloom.trainer.setup.machine import USABLE_MEMORY, choose_workers, is_under_torchrun, memory_demand

log = logging.getLogger(__name__)

Changes = dict[str, Any]
_MIN_CONTEXT = 128


def check_memory(config: TrainConfig, checkpoint: Path | None, branches: bool = False) -> None:
    """`checkpoint` is the one that the run resumes from, or `branches` from."""
    demand = memory_demand(config)
    if demand.share <= 1:
        return
    problem = f"Training takes {demand}."
    if config.check_memory is False:
        log.warning(problem)
        return
    advice = "No change of settings makes it fit, so it needs more memory or a smaller model."
    if changes := _fitting_changes(config, is_new=checkpoint is None):
        needs_branch = not branches and any(on_resume(TrainConfig, key) is OnResume.FIXED for key in changes)
        how = f"A resume cannot take all of this, so branch: {_branch(checkpoint, changes)}"
        if not (checkpoint and needs_branch):
            how = f"Add: {_flags(changes)}"
        advice = f"It would fit in {memory_demand(_changed(config, changes)).need / 1e9:,.1f} GB. {how}"
    raise InputError(f"{problem} {advice}\nThis is an estimate. To try all the same, add --check-memory false.")


def advice_after_running_out(config: TrainConfig, run: Path, checkpoint: Path | None, on_host: bool) -> str:
    """What to try once memory has run out. `checkpoint` is the run's latest, if it has saved one."""
    again = f"tokenloom train --out {shlex.quote(str(run))}"
    options = [f"{'Use fewer --workers, or end' if on_host else 'Free the device of'} other programs."]
    if is_transformer(config.model) and not config.train.recompute:
        options.append(f"Or use activation checkpointing, which changes no result: `{again} --train.recompute true`.")
    if (size := _micro_batch_size(config)) > 1:
        halved = {"train.micro_batch_size": size // 2}
        if checkpoint:
            options.append(
                f"A smaller micro-batch changes the bits, and needs a branch: `{_branch(checkpoint, halved)}`."
            )
        else:
            options.append(f"Or use a smaller micro-batch: `{again} {_flags(halved)}`.")
    else:
        options.append("Otherwise start a new run with a shorter --model.context or a smaller model.")
    return " ".join(options)


def _fitting_changes(config: TrainConfig, is_new: bool) -> Changes | None:
    """Take remedies until the run fits, and then leave out each that it can do without."""

    def fits(changes: Changes, share: float) -> bool:
        return memory_demand(_changed(config, changes)).share <= share

    for share in (USABLE_MEMORY, 1):  # Advice that leaves a margin comes first.
        changes: Changes = {}
        for remedy in _remedies(config, is_new):
            changes |= remedy
            if fits(changes, share):
                for key in reversed(list(changes)):
                    if fits(fewer := {name: value for name, value in changes.items() if name != key}, share):
                        changes = fewer
                return changes
    return None


def _remedies(config: TrainConfig, is_new: bool) -> Iterator[Changes]:
    """Changes that save memory, beginning with those that matter least to the result."""
    if not is_under_torchrun():
        yield from ({"workers": count} for count in range(choose_workers(config) - 1, 0, -1))
    if is_transformer(config.model):
        yield {"train.recompute": True}
    yield from ({"train.micro_batch_size": size} for size in _halves(_micro_batch_size(config), 1))
    if config.lora.rank:
        yield {"train.base_dtype": "bfloat16"}
    yield {"train.exact": False}
    if is_new and config.init and is_transformer(config.model):
        yield {"lora.rank": min(8, config.lora.rank or 8)}
        yield {"train.base_dtype": "bfloat16"}
    if is_new and config.model.kind and not config.init:
        yield from ({"model.size": size} for size in reversed(list(get_family(config.model.kind).sizes)))
    yield from ({"model.context": size} for size in _halves(resolve_batching(config).context, _MIN_CONTEXT))


def _changed(config: TrainConfig, changes: Changes) -> TrainConfig:
    config = config.override(changes)
    if "model.size" not in changes:
        return config
    old = config.model
    named = ModelConfig(kind=old.kind, size=old.size, context=old.context, vocab_size=old.vocab_size, tied=old.tied)
    return replace(config, model=resolve_model(named))


def _micro_batch_size(config: TrainConfig) -> int:
    batching = resolve_batching(config)
    return min(batching.micro_batch_size, batching.batch_size)


def _halves(value: int, least: int) -> Iterator[int]:
    while (value := value // 2) >= least:
        yield value


def _flags(changes: Changes) -> str:
    flags = " ".join(f"--{key.replace('_', '-')} {str(value).lower()}" for key, value in changes.items())
    return f"{flags} (in place of any dimensions that you gave)" if "model.size" in changes else flags


def _branch(checkpoint: Path | None, changes: Changes) -> str:
    return f"tokenloom train --resume-from {shlex.quote(str(checkpoint))} --out NEW_FOLDER {_flags(changes)}"
