"""The settings that the trainer runs on, once every automatic choice is made. None of them can be None.

A run stores its choices as a `TrainConfig`, which is also what callbacks and trackers see. `resolve` narrows that.
"""

from dataclasses import dataclass

from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.resolved import narrow
from tokenloom.data.config import LoaderConfig
from tokenloom.data.order.micro_batches import Batching


@dataclass(frozen=True)
class ResolvedOptimizer:
    """See `OptimizerConfig`."""

    kind: str
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    clip: float
    multipliers: dict[str, float]
    embedding_lr_factor: float
    head_lr_factor: float
    norm_lr_factor: float
    recipe: str


@dataclass(frozen=True)
class ResolvedValidation:
    """See `ValidationConfig`."""

    every: int
    tokens: int
    patience: int
    min_delta: float


@dataclass(frozen=True)
class ResolvedConfig:
    """A field without a comment is the setting of that name in `TrainConfig` or in its `train` section."""

    threads: int
    seed: int
    steps: int
    steps_per_epoch: int
    """It is 0 for a mixture, in which each source has epochs of its own."""
    first_step: int
    """The step that `train.start_epoch` and `train.start_batch` name."""
    last_step: int
    """The step after which this launch stops: the end of the budget, or `stop_at`."""
    exact: bool
    precision: str
    kernels: str
    compile: bool
    recompute: bool
    max_skipped: int
    batching: Batching
    optimizer: ResolvedOptimizer
    validation: ResolvedValidation
    checkpoint: CheckpointConfig
    loader: LoaderConfig


def resolve_batching(config: TrainConfig) -> Batching:
    """The batch settings are chosen before the rest, because the budget in steps depends on them."""
    context, loop = config.model.context, config.train
    assert context
    tokens = loop.batch_tokens or 0
    size = loop.batch_size or max(1, tokens // context)
    return narrow(Batching, loop, context=context, batch_size=size, batch_tokens=tokens, phases=config.data.phases)


def steps_per_epoch(config: TrainConfig, steps_per_pass: int) -> int:
    return config.train.steps_per_epoch or (0 if config.data.mix else steps_per_pass)


def resolve(config: TrainConfig, steps_per_pass: int) -> ResolvedConfig:
    """Narrow settings whose automatic choices are made. `steps_per_pass` comes from the size of the data set."""
    loop, epoch = config.train, steps_per_epoch(config, steps_per_pass)
    assert loop.steps
    require(not epoch or loop.start_batch < epoch, f"train.start_batch must be below {epoch}, the batches in an epoch.")
    first = loop.start_epoch * epoch + loop.start_batch
    require(first < loop.steps, f"The run would start at step {first}, and its budget is {loop.steps}.")
    return narrow(
        ResolvedConfig,
        loop,
        threads=config.threads,
        steps_per_epoch=epoch,
        first_step=first,
        last_step=min(loop.steps, config.stop_at or loop.steps),
        batching=resolve_batching(config),
        optimizer=narrow(ResolvedOptimizer, config.optimizer, recipe=loop.recipe),
        validation=narrow(ResolvedValidation, config.validation),
        checkpoint=config.checkpoint,
        loader=config.loader,
    )
