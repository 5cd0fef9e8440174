"""Choosing the task: for a run by its settings and its data, and for a stored model by its assets."""

import pkgutil
from collections.abc import Iterable
from dataclasses import replace

from tokenloom.checkpoint.locate import Origin
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.registry import DEFAULT_TASK, TASKS
from tokenloom.tasks.base import Overrides, Task
from tokenloom.tasks.pretrain import OwnExamples


def get_task(kind: str | None) -> type[Task]:
    return pkgutil.resolve_name(TASKS[kind or DEFAULT_TASK])


def task_of_run(config: TrainConfig, overrides: Overrides) -> type[Task]:
    """A user's own examples can replace the data of a language model. The other tasks refuse them."""
    task = get_task(config.data.kind)
    return OwnExamples if overrides.datasets and task.asset is None else task


def kind_of_model(model: Origin | None) -> str:
    """Models without assets are plain language models, whichever task trained them."""
    return next((kind for kind in TASKS if model and get_task(kind).asset in model.assets), DEFAULT_TASK)


def detect_kind(config: TrainConfig, kinds: Iterable[str] = TASKS, default: str = DEFAULT_TASK) -> str:
    return next((kind for kind in kinds if get_task(kind).recognizes(config)), default)


def with_kind(config: TrainConfig, origin: Origin | None) -> TrainConfig:
    """Fill in `data.kind`, and refuse the settings and the weights of another task."""
    if config.data.kind is None and config.data.sources:
        config = replace(config, data=replace(config.data, kind=detect_kind(config)))
    task = get_task(config.data.kind)
    for kind in TASKS:
        foreign = [name for name in get_task(kind).sections if name not in task.sections]
        given = [name for name in foreign if getattr(config, name) != getattr(TrainConfig, name)]
        foreign = [name for name in get_task(kind).data_settings if name not in task.data_settings]
        given += [f"data.{name}" for name in foreign if getattr(config.data, name)]
        require(not given, f"The settings of {', '.join(given)} are for {kind} data.")
    trained_on = kind_of_model(origin)
    require(not origin or get_task(trained_on).asset == task.asset, f"These weights were trained on {trained_on} data.")
    return config
