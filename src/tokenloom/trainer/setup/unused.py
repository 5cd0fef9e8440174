"""Warning of the settings that a new run was given, and that have no effect on it."""

import logging
from collections.abc import Iterator, Sequence

from tokenloom.config.train import OptimizerConfig, TrainConfig
from tokenloom.core.registry import MODEL_FAMILIES, TASKS
from tokenloom.core.settings import flatten, to_dict
from tokenloom.models.family import get_family
from tokenloom.tasks.base import Task
from tokenloom.tasks.select import get_task

log = logging.getLogger(__name__)

_OF_BUILT_IN_OPTIMIZER = ("kind", "lr", "weight_decay", "beta1", "beta2")
_LR_FACTORS = ("embedding_lr_factor", "head_lr_factor", "norm_lr_factor")


def warn_of_unused_settings(given: TrainConfig, task: Task, has_tokenizer: bool) -> None:
    """`task` has the resolved settings. `has_tokenizer` tells that a pretrained model or the caller brings one.

    A setting at its default counts as not given, since a run's config.toml spells them all.
    """
    defaults = flatten(to_dict(TrainConfig(optimizer=OptimizerConfig().with_classic_defaults())))
    keys = [key for key, value in flatten(to_dict(given)).items() if value != defaults.get(key)]
    for reason, names in _idle_settings(task, has_tokenizer):
        sections = tuple(f"{name}." for name in names)
        if unused := [key for key in keys if key in names or key.startswith(sections)]:
            log.warning("%s, so these settings have no effect: %s.", reason, ", ".join(unused))


def _idle_settings(task: Task, has_tokenizer: bool) -> Iterator[tuple[str, Sequence[str]]]:
    """Each reason that holds for this run, with the settings or the sections that it leaves without effect."""
    config = task.config
    of_tasks = [name for kind in TASKS for name in get_task(kind).own_settings]
    yield f"The data is {config.data.kind or 'your own'}", [name for name in of_tasks if name not in task.own_settings]
    if kind := config.model.kind:
        of_families = {name for each in MODEL_FAMILIES for name in get_family(each).own_settings}
        yield f"model.kind is {kind}", [f"model.{name}" for name in of_families - set(get_family(kind).own_settings)]
    if task.overrides.optimizer:
        yield "The optimizer is your own", [f"optimizer.{name}" for name in (*_OF_BUILT_IN_OPTIMIZER, *_LR_FACTORS)]
    elif config.model.tied:
        yield "The output layer is tied to the embeddings", ["optimizer.head_lr_factor"]
    if has_tokenizer:
        yield "No tokenizer is fitted for this run", ["tokenizer.vocab_size", "tokenizer.split"]
    if not config.lora.rank:
        yield "There is no --lora.rank and all the weights train", ["lora"]
    if not config.validation.patience:
        yield "There is no --validation.patience", ["validation.min_delta"]
    if not config.rollout.env:
        yield "There is no --rollout.env", ["rollout"]
    if config.tracking.wandb == "off":
        yield "tracking.wandb is off", ["tracking.project"]
