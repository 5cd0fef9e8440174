"""The two recipes, which are the defaults of a network's shape and of its optimizer. docs/benchmarks.md has the sweeps.

The tuned one is for pretraining a new GPT of the sizes at which it was measured, on enough text. All else takes the
classic one.
"""

import math
from dataclasses import replace

from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import count_parameters, get_family, resolve_model
from tokenloom.tasks.base import Task

_MAX_TUNED_PARAMETERS = 30_000_000  # Without the embeddings.
# Less text is repeated for several epochs, or shows each token too seldom. An untied head then learns it by heart.
_MIN_TUNED_TOKENS = 300_000
_MIN_TOKENS_PER_ID = 100


def choose_recipe(task: Task, model: ModelConfig) -> TrainConfig:
    """The task's settings with the recipe, and with `model` and what the recipe decides of it. It has its size."""
    config, own = task.config, task.overrides
    loop, is_new = config.train, not (own.model or config.init or task.asset)
    # Batches that the user has sized go with the usual context of the model's size.
    is_batched = bool(loop.batch_size or loop.batch_tokens or loop.micro_batch_size) or loop.buckets != "auto"
    tuned = get_family(model.kind).tuned(model, lengthen=not is_batched) if is_new else None
    recipe = loop.recipe
    if recipe is None:
        is_usual = task.defaults.tunes and config.optimizer.kind != "adamw" and not (own.optimizer or own.objective)
        is_measured = tuned and count_parameters(replace(resolve_model(tuned), vocab_size=None)) < _MAX_TUNED_PARAMETERS
        has_data = task.training_tokens >= max(_MIN_TUNED_TOKENS, _MIN_TOKENS_PER_ID * (task.vocab_size or 0))
        recipe = "tuned" if is_usual and is_measured and has_data else "classic"
    require(
        tuned or recipe == "classic",
        "The tuned recipe is for a new GPT on text, with an untied head, QK-norm, two layers or more, a width of 64 or "
        "more and a head width of 16 or more. Use --train.recipe classic.",
    )
    return replace(config, model=tuned if tuned and recipe == "tuned" else model, train=fill(loop, recipe=recipe))


def with_hyperparameters(config: TrainConfig, training_tokens: int) -> TrainConfig:
    """Fill in what the recipe decides of the optimizer and of the schedule, apart from the peak learning rate."""
    if config.train.recipe == "classic":
        return replace(config, optimizer=config.optimizer.with_classic_defaults())
    # Weights forget over 1 / (lr × weight decay) steps. This keeps that at several epochs of a small data set.
    weight_decay = min(0.3, max(0.02, round(120_000 / max(1, training_tokens), 2)))
    optimizer = fill(config.optimizer, weight_decay=weight_decay, beta1=0.8, beta2=0.99)
    # The peak rate falls with the root of the width, and this keeps that of the embeddings the same at every width.
    assert config.model.width
    embeddings = round(6 * math.sqrt(config.model.width / 128), 1)
    optimizer = fill(optimizer, embedding_lr_factor=embeddings, head_lr_factor=0.5, norm_lr_factor=3.0)
    decay_share = 0.8 if config.schedule.kind == "warmup_stable_decay" else None
    return replace(config, optimizer=optimizer, schedule=fill(config.schedule, decay_share=decay_share))
