"""The automatic settings. They depend on the data and the other settings, never on the machine.

Only the cadence of validation depends on the budget, so that a run which is made longer equals
one that was planned that long.
"""

import math
from dataclasses import replace

from tokenloom.config.train import LoopConfig, TrainConfig
from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.data.order.micro_batches import Task
from tokenloom.data.store import Store
from tokenloom.models.config import ModelConfig, Size, activation_bytes, count_parameters, resolve_model
from tokenloom.schedules.curves import Schedule, ScheduleConfig
from tokenloom.tasks.overrides import Overrides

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
_FEWEST_TOKENS = 800_000  # Small data is repeated to reach this, but at most _MOST_EPOCHS times.
_MOST_EPOCHS = 8
_POLICY_BUDGET = 3_000_000, 40  # Policies go on improving over many more passes.
_LONGEST_CHAT = 2048
_FEWEST_STEPS = 100
_FEWEST_MICRO_TOKENS = 512  # Below this, matrix products are too small to be efficient.
_MOST_MICRO_BATCHES = 8
_MICRO_BYTES = 4e9  # Of activations.


def choose(
    config: TrainConfig, store: Store | None, parts: Overrides, vocab_size: int | None, context: int | None
) -> TrainConfig:
    """Settle every setting that is still None, other than those of the machine. `context` is that of --init."""
    needed, length = _measure_examples(config, store, parts)
    model = _choose_model(fill(config.model, context=needed or context), store, parts, vocab_size)
    assert model.context
    if config.data.kind == "robot":
        require(model.context >= (needed or 0), f"model.context must be at least {needed}, for the longest chunk.")
    length = min(length or model.context, model.context)
    # Without the embeddings, which add little to the work of a step.
    size = count_parameters(replace(model, vocab_size=None)) if model.kind else 1_000_000
    # The batch that still pays grows with the model: 2,048 tokens at 1M parameters, 524,288 at 1B.
    usual_tokens = 1 << min(19, max(11, round(math.log2(size**0.8 / 30))))
    if _fine_tuning(config):
        usual_tokens = min(usual_tokens, 16 * length)
    config = replace(config, model=model, train=_choose_batches(config.train, model, length, usual_tokens))
    task = Task.of(config, store, parts)
    steps = _choose_steps(config.train, task)
    batch_tokens = config.train.batch_tokens or (config.train.batch_size or 1) * length
    return replace(
        fill(config, threads=1),
        train=replace(config.train, steps=steps, tokens=None, epochs=None),
        optimizer=fill(config.optimizer, lr=float(f"{_choose_rate(config):.2g}")),
        schedule=_choose_schedule(config.schedule, steps, max(10, usual_tokens // 256)),
        validation=fill(config.validation, every=_round_up(steps / 10), tokens=max(16_384, 8 * batch_tokens)),
    )


def _fine_tuning(config: TrainConfig) -> bool:
    return bool(config.init) and config.data.kind != "robot"


def _choose_rate(config: TrainConfig) -> float:
    width = config.model.width or 256  # A user's own network does not say.
    rate = 0.1 / math.sqrt(width) if config.optimizer.kind == "muon" else min(5e-3, 0.5 / width)
    rate *= 3 if config.model.kind == "lstm" else 1  # Its gates bound the activations, and it learns slowly otherwise.
    if _fine_tuning(config):
        rate = 5e-4 if config.lora.rank else min(rate / 10, 0.03 / width)
    return rate / 5 if config.data.kind == "preference" else rate


def _choose_model(model: ModelConfig, store: Store | None, parts: Overrides, vocab_size: int | None) -> ModelConfig:
    model = fill(model, vocab_size=vocab_size)
    require(
        (model.vocab_size or 0) >= (vocab_size or 0),
        f"model.vocab_size ({model.vocab_size}) is smaller than the tokenizer's vocabulary ({vocab_size}).",
    )
    tokens = store.count("train", "tokens") if store else 0
    context = model.context
    if parts.model is None:
        require(model.vocab_size, "Your examples come without a tokenizer, so set model.vocab_size.")
        model = resolve_model(fill(model, size=next(size for size, most in _SIZES.items() if tokens < most)))
    else:
        own = getattr(parts.model, "config", None)
        bare = ModelConfig(context=context or 128, vocab_size=model.vocab_size)
        model = own if isinstance(own, ModelConfig) else bare
        context = context or getattr(own, "context", None)
    assert model.context
    if store and context is None:  # A context that the user did not ask for gives way to small data.
        power_of_two = 1 << (max(16, tokens // 16).bit_length() - 1)
        model = replace(model, context=min(model.context, power_of_two))
    require(
        not store or store.kind != "text" or tokens > (model.context or 0),
        f"There is too little text: {tokens:,} training tokens, for a context of {model.context:,}. "
        "Add text, or lower --model.context.",
    )
    return model


def _measure_examples(config: TrainConfig, store: Store | None, parts: Overrides) -> tuple[int | None, int | None]:
    """Chats and chunks are as long as they are. Gives the context that they call for, and their mean length."""
    if store is None or store.kind == "text":
        return None, None
    limit = config.model.context or min(config.model.max_context or _LONGEST_CHAT, _LONGEST_CHAT)
    task = Task.of(replace(config, model=replace(config.model, context=limit)), store, parts)
    training, held_out = (getattr(each, "lengths") for each in (task.examples, task.validation_examples))  # noqa: B009
    longest = int(max(training.max(), held_out.max(initial=0)))
    if processor := task.processor:  # With room for the longest chunk after any task, also a new one.
        room = max(each.max_tokens for each in processor.statistics) + (processor.settings.history or 1)
        longest = room + longest + 64 if processor.tasks else max(room, longest)
    return longest, round(training.mean())


def _choose_batches(loop: LoopConfig, model: ModelConfig, length: int, usual_tokens: int) -> LoopConfig:
    size = loop.batch_size or max(1, (loop.batch_tokens or usual_tokens) // length)
    pieces = min(_MOST_MICRO_BATCHES, max(1, size * length // _FEWEST_MICRO_TOKENS))
    micro = max(1, min(-(-size // pieces), int(_MICRO_BYTES / activation_bytes(model, loop.recompute))))
    return fill(loop, batch_size=None if loop.batch_tokens else size, micro_batch_size=micro)


def _choose_steps(loop: LoopConfig, task: Task) -> int:
    if loop.epochs or loop.start_epoch or task.config.checkpoint.every_epochs:
        require(
            task.steps_per_epoch,
            "A mixture has no epochs, as each source cycles on its own. Use steps or tokens, "
            "or set train.steps_per_epoch.",
        )
    if loop.steps:
        return loop.steps
    if loop.epochs:
        return math.ceil(round(loop.epochs * (task.steps_per_epoch or 0), 6))
    if loop.tokens:
        return math.ceil(loop.tokens / task.tokens_per_step)
    if _fine_tuning(task.config):
        return task.steps_per_pass * (2 if task.config.data.kind == "chat" else 1)
    fewest, most = (_FEWEST_TOKENS, _MOST_EPOCHS) if task.processor is None else _POLICY_BUDGET
    passes = min(most, max(1, round(fewest / task.tokens_per_step / task.steps_per_pass)))
    return max(_FEWEST_STEPS, passes * task.steps_per_pass)


def _choose_schedule(schedule: ScheduleConfig, steps: int, usual_warmup: int) -> ScheduleConfig:
    room = steps // 2  # For the warm-up, which takes no more than the other phases leave.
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
