"""The automatic settings. They depend on the data and the other settings, never on the machine.

Only the cadence of validation depends on the budget, so that a run which is made longer equals
one that was planned that long.
"""

import math
from dataclasses import replace

from tokenloom.config.resolved import resolve_batching, steps_per_epoch
from tokenloom.config.train import LoopConfig, TrainConfig
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.data.order.micro_batches import MicroBatcher
from tokenloom.models.config import ModelConfig, Size
from tokenloom.models.family import activation_bytes, count_parameters, get_family, resolve_model
from tokenloom.schedules.curves import Schedule, ScheduleConfig
from tokenloom.tasks.base import Defaults, Task

# A size is chosen below this many training tokens: about ten to twenty for each parameter.
_SIZES: dict[Size, float] = {
    "1m": 2e7,
    "5m": 1.5e8,
    "15m": 5e8,
    "50m": 1.5e9,
    "125m": 5e9,
    "350m": 1.5e10,
    "1b": math.inf,
}
_MIN_STEPS = 100
_MIN_MICRO_BATCH_TOKENS = 512  # Below this, matmuls are too small to be efficient.
_MAX_MICRO_BATCHES = 8
_MAX_ACTIVATION_BYTES = 4e9


def choose_defaults(task: Task, initial_context: int | None) -> TrainConfig:
    """Choose each automatic setting that is still None. `initial_context` is the context of the model of --init."""
    config, lengths = task.config, task.example_lengths()
    fine_tuning = bool(config.init) and task.defaults.fine_tunes
    model = _choose_model(task, fill(config.model, context=lengths.context if lengths else initial_context))
    assert model.context
    length = min(lengths.mean, model.context) if lengths else model.context
    # The embeddings are left out, as they add little to the compute of a step. A user's own network counts as small.
    size = count_parameters(replace(model, vocab_size=None)) if model.kind else 1_000_000
    # The critical batch size grows with the model: 2,048 tokens at 1M parameters, and 524,288 at 1B.
    usual_tokens = 1 << min(19, max(11, round(math.log2(size**0.8 / 30))))
    if fine_tuning:
        usual_tokens = min(usual_tokens, 16 * length)
    config = replace(config, model=model, train=_choose_batches(config.train, model, length, usual_tokens))
    batching = resolve_batching(config)
    steps = _choose_steps(config, MicroBatcher(batching, task.datasets(model.context)), task.defaults, fine_tuning)
    batch_tokens = batching.batch_tokens or batching.batch_size * length
    return replace(
        fill(config, threads=1),
        train=replace(config.train, steps=steps, tokens=None, epochs=None),
        optimizer=fill(
            config.optimizer, lr=float(f"{_choose_lr(config, size, fine_tuning) / task.defaults.lr_divisor:.2g}")
        ),
        schedule=_choose_schedule(config.schedule, steps, max(10, usual_tokens // 256)),
        validation=fill(config.validation, every=_round_up(steps / 10), tokens=max(16_384, 8 * batch_tokens)),
    )


def _choose_lr(config: TrainConfig, size: int, fine_tuning: bool) -> float:
    width = config.model.width or 256  # A user's own network does not give its width.
    lr = 0.1 / math.sqrt(width) if config.optimizer.kind == "muon" else min(5e-3, 0.5 / width)
    lr *= get_family(config.model.kind).lr_factor
    if not fine_tuning:
        return lr
    # A small base has little to forget and much to learn, so up to 5M parameters it takes half its pretraining rate.
    # That share falls with its size, and by 100M the usual rates of fine-tuning have taken over.
    small_base = lr / 2 * min(1.0, (5e6 / size) ** 1.25)
    return max(small_base, 5e-4 if config.lora.rank else min(lr / 10, 0.03 / width))


def _choose_model(task: Task, model: ModelConfig) -> ModelConfig:
    model, tokens = fill(model, vocab_size=task.vocab_size), task.training_tokens
    if model.vocab_size and task.vocab_size:
        require(
            model.vocab_size >= task.vocab_size,
            f"model.vocab_size ({model.vocab_size}) is smaller than the tokenizer's vocabulary ({task.vocab_size}).",
        )
    asked_context = model.context
    if task.overrides.model is None:
        require(model.vocab_size, "Your examples come without a tokenizer, so set model.vocab_size.")
        model = resolve_model(fill(model, size=next(size for size, most in _SIZES.items() if tokens < most)))
    else:
        own = getattr(task.overrides.model, "config", None)
        bare = ModelConfig(context=asked_context or 128, vocab_size=model.vocab_size)
        model = own if isinstance(own, ModelConfig) else bare
        asked_context = asked_context or getattr(own, "context", None)
    if tokens and model.context and not asked_context:  # A default context is shortened for a small data set.
        power_of_two = 1 << (max(16, tokens // 16).bit_length() - 1)
        model = replace(model, context=min(model.context, power_of_two))
    return model


def _choose_batches(loop: LoopConfig, model: ModelConfig, length: int, usual_tokens: int) -> LoopConfig:
    size = loop.batch_size or max(1, (loop.batch_tokens or usual_tokens) // length)
    count = min(_MAX_MICRO_BATCHES, max(1, size * length // _MIN_MICRO_BATCH_TOKENS))
    fits_memory = int(_MAX_ACTIVATION_BYTES / activation_bytes(model, loop.recompute))
    micro_batch_size = max(1, min(ceil_div(size, count), fits_memory))
    return fill(loop, batch_size=None if loop.batch_tokens else size, micro_batch_size=micro_batch_size)


def _choose_steps(config: TrainConfig, batcher: MicroBatcher, defaults: Defaults, fine_tuning: bool) -> int:
    loop = config.train
    if loop.epochs or loop.start_epoch or config.checkpoint.every_epochs:
        require(
            steps_per_epoch(config, batcher.steps_per_pass),
            "A mixture has no epochs, as each source cycles on its own. Use steps or tokens, "
            "or set train.steps_per_epoch.",
        )
    if loop.steps:
        return loop.steps
    if loop.epochs:
        return math.ceil(round(loop.epochs * steps_per_epoch(config, batcher.steps_per_pass), 6))
    if loop.tokens:
        return math.ceil(loop.tokens / batcher.tokens_per_step)
    if fine_tuning:
        return defaults.fine_tuning_epochs * batcher.steps_per_pass
    passes = round(defaults.min_tokens / batcher.tokens_per_step / batcher.steps_per_pass)
    return max(_MIN_STEPS, min(defaults.max_epochs, max(1, passes)) * batcher.steps_per_pass)


def _choose_schedule(schedule: ScheduleConfig, steps: int, usual_warmup: int) -> ScheduleConfig:
    room = steps // 2  # The default warmup takes no more steps than the other phases leave.
    if schedule.kind == "warmup_stable_decay":
        bare = Schedule(replace(schedule, warmup_steps=0), steps)
        if schedule.stable_steps is None:
            room = bare.decay_start
        else:
            room = steps - bare.decay_end if schedule.decay_steps else (steps - bare.decay_start) // 2
    warmup = 0 if schedule.kind == "cosine" else min(usual_warmup, room)
    return Schedule(fill(schedule, warmup_steps=warmup), steps).config


def _round_up(value: float) -> int:
    """The next of 10, 20, 50, 100, 200, 500, ..."""
    return next(digit * 10**power for power in range(1, 20) for digit in (1, 2, 5) if digit * 10**power >= value)
