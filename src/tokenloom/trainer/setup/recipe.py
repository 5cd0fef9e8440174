"""The two recipes, which are the defaults of a network's shape and of its optimizer. docs/benchmarks.md has the sweeps.

The tuned one is for pretraining a new GPT of the sizes at which it was measured. All else takes the classic one.
"""

from dataclasses import replace

from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import count_parameters, get_family, resolve_model
from tokenloom.tasks.base import Task

_MAX_TUNED_PARAMETERS = 30_000_000  # Without the embeddings.


def choose_recipe(task: Task, model: ModelConfig) -> TrainConfig:
    """The task's settings with the recipe, and with `model` and what the recipe decides of it. It has its size."""
    config, own = task.config, task.overrides
    tuned = None if own.model or config.init or task.asset else get_family(model.kind).tuned(model)
    recipe = config.train.recipe
    if recipe is None:
        is_usual = task.defaults.tunes and config.optimizer.kind != "adamw" and not (own.optimizer or own.objective)
        is_measured = tuned and count_parameters(replace(resolve_model(tuned), vocab_size=None)) < _MAX_TUNED_PARAMETERS
        recipe = "tuned" if is_usual and is_measured else "classic"
    require(
        tuned or recipe == "classic",
        "The tuned recipe is for a new GPT on text, with an untied head, QK-norm, two layers or more, a width of 64 or "
        "more and heads of 16 or more. Use --train.recipe classic.",
    )
    return replace(
        config, model=tuned if tuned and recipe == "tuned" else model, train=fill(config.train, recipe=recipe)
    )


def with_hyperparameters(config: TrainConfig, training_tokens: int) -> TrainConfig:
    """Fill in what the recipe decides of the optimizer and of the schedule, apart from the peak learning rate."""
    if config.train.recipe == "classic":
        return replace(config, optimizer=config.optimizer.with_classic_defaults())
    optimizer = fill(config.optimizer, weight_decay=0.02, beta1=0.8, beta2=0.99)
    optimizer = fill(optimizer, embedding_lr_factor=6.0, head_lr_factor=0.5, norm_lr_factor=3.0)
    return replace(config, optimizer=optimizer, schedule=fill(config.schedule, decay_share=0.8))
