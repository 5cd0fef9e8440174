"""The automatic settings. They depend on the data, the other settings, and the kind of device with its total memory.

They never depend on the number of workers, or on the memory that is free.
Only the cadence of validation depends on the budget, so that a run which is made longer equals
one that was planned that long.
"""

import bisect
import logging
import math
from dataclasses import replace

from tokenloom.checkpoint.locate import locate
from tokenloom.config.resolved import resolve_batching, steps_per_epoch
from tokenloom.config.train import OptimizerConfig, TrainConfig
from tokenloom.core.arithmetic import ceil_div
from tokenloom.core.errors import require
from tokenloom.core.resources import is_onednn_faster
from tokenloom.core.settings import fill
from tokenloom.data.order.micro_batches import MicroBatcher
from tokenloom.models.config import ModelConfig, Size
from tokenloom.models.family import count_parameters, get_family, is_transformer, resolve_model
from tokenloom.schedules.curves import Schedule, ScheduleConfig
from tokenloom.tasks.base import Defaults, Task
from tokenloom.trainer.setup.machine import USABLE_MEMORY, find_device
from tokenloom.trainer.setup.memory import Device, estimate_memory, micro_batch_bytes
from tokenloom.trainer.setup.recipe import choose_recipe, with_hyperparameters

log = logging.getLogger(__name__)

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
# Below these, matmuls are too small to be efficient.
_MIN_MICRO_BATCH_TOKENS_ON_CPU = 512
_MIN_MICRO_BATCH_TOKENS_ON_GPU = 2048
_MAX_MICRO_BATCHES = 8
_MIN_FUSED_PARAMETERS = 400_000  # A smaller model would hardly win back the time to compile the kernels.
_MAX_ACTIVATION_BYTES_ON_CPU = 4e9
_MIN_BFLOAT16_BASE_ON_CPU = 400_000_000  # In parameters. A smaller base is not worth widening for each matmul.


def choose_defaults(task: Task, initial_context: int | None) -> TrainConfig:
    """Choose each automatic setting that is still None. `initial_context` is the context of the model of --init."""
    lengths = task.example_lengths()
    fine_tuning = bool(task.config.init) and task.defaults.fine_tunes
    config = _choose_model(task, fill(task.config.model, context=lengths.context if lengths else initial_context))
    config, model = with_hyperparameters(config, task.training_tokens), config.model
    assert model.context
    length = min(lengths.mean, model.context) if lengths else model.context
    # The embeddings are left out, as they add little to the compute of a step. A user's own network counts as small.
    size = count_parameters(replace(model, vocab_size=None)) if model.kind else 1_000_000
    # The critical batch size grows with the model: 2,048 tokens at 1M parameters, and 524,288 at 1B.
    usual_tokens = 1 << min(19, max(11, round(math.log2(size**0.8 / 30))))
    if fine_tuning:
        usual_tokens = min(usual_tokens, 16 * length)
    lr = _choose_lr(config, size, fine_tuning) / task.defaults.lr_divisor
    device = find_device(config.device)
    config = _choose_base_dtype(replace(config, optimizer=_choose_optimizer(config, lr)), device)
    config = _choose_kernels(task, config, device, size)
    config = _choose_batches(config, device, length, usual_tokens)
    batching = resolve_batching(config)
    steps = _choose_steps(config, MicroBatcher(batching, task.datasets(model.context)), task.defaults, fine_tuning)
    batch_tokens = batching.batch_tokens or batching.batch_size * length
    return replace(
        fill(config, threads=1),
        train=replace(config.train, steps=steps, tokens=None, epochs=None),
        schedule=_choose_schedule(config.schedule, steps, max(10, usual_tokens // 256)),
        validation=fill(config.validation, every=_round_up(steps / 10), tokens=max(16_384, 8 * batch_tokens)),
    )


def _choose_optimizer(config: TrainConfig, lr: float) -> OptimizerConfig:
    optimizer = fill(config.optimizer, kind="muon", lr=float(f"{lr:.2g}"))
    if config.lora.rank and config.optimizer.kind == "muon":
        log.warning("optimizer.kind is muon, but LoRA trains no hidden matrix. This run uses adamw, and stores that.")
    return replace(optimizer, kind="adamw") if config.lora.rank else optimizer


def _choose_lr(config: TrainConfig, size: int, fine_tuning: bool) -> float:
    width = config.model.width or 256  # A user's own network does not give its width.
    lr = min(5e-3, 0.5 / width) if config.optimizer.kind == "adamw" else 0.1 / math.sqrt(width)
    lr *= get_family(config.model.kind).lr_factor
    if not fine_tuning:
        return lr
    # A small base has little to forget and much to learn, so up to 5M parameters it takes half its pretraining rate.
    # That share falls with its size, and by 100M the usual rates of fine-tuning have taken over.
    small_base = lr / 2 * min(1.0, (5e6 / size) ** 1.25)
    return max(small_base, 5e-4 if config.lora.rank else min(lr / 10, 0.03 / width))


def _choose_model(task: Task, model: ModelConfig) -> TrainConfig:
    """The settings with the recipe and the resolved model."""
    model = fill(model, vocab_size=task.vocab_size)
    tokens = task.training_tokens
    if model.vocab_size and task.vocab_size:
        require(
            model.vocab_size >= task.vocab_size,
            f"model.vocab_size ({model.vocab_size}) is smaller than the tokenizer's vocabulary ({task.vocab_size}).",
        )
    asked_context = model.context
    size = next(size for size, most in _SIZES.items() if tokens < most)
    config = choose_recipe(task, fill(model, size=size))
    if task.overrides.model is None:
        require(model.vocab_size, "Your examples come without a tokenizer, so set model.vocab_size.")
        model = resolve_model(config.model)
    else:
        own = getattr(task.overrides.model, "config", None)
        bare = ModelConfig(context=asked_context or 128, vocab_size=model.vocab_size)
        model = own if isinstance(own, ModelConfig) else bare
        asked_context = asked_context or getattr(own, "context", None)
    if tokens and model.context and not asked_context:  # A default context is shortened for a small data set.
        power_of_two = 1 << (max(16, tokens // 16).bit_length() - 1)
        model = replace(model, context=min(model.context, power_of_two))
    return replace(config, model=model)


def _choose_base_dtype(config: TrainConfig, device: Device) -> TrainConfig:
    if not config.lora.rank:
        require(not config.train.base_dtype, "train.base_dtype is for a LoRA. Give --lora.rank, or leave it out.")
    if config.train.base_dtype or not config.lora.rank:
        return config
    is_narrow = device.autocasts(config) if device.is_gpu else _widens_losslessly(config)
    return replace(config, train=replace(config.train, base_dtype="bfloat16" if is_narrow else "float32"))


def _choose_kernels(task: Task, config: TrainConfig, device: Device, size: int) -> TrainConfig:
    is_stock = task.overrides.model is None and get_family(config.model.kind).can_fuse(config.model)
    can_fuse = is_stock and not (config.lora.rank or config.train.compile)
    require(
        can_fuse or config.train.kernels != "fused",
        "The fused kernels are for our own GPT, without dropout, LoRA or train.compile. Use --train.kernels plain.",
    )
    # The kernels round attention scores to bfloat16, which is safe only while QK-norm keeps those small.
    pays = task.defaults.fuses and size >= _MIN_FUSED_PARAMETERS and config.model.qk_norm
    unfused = "onednn" if is_onednn_faster() else "plain"
    kernels = "plain" if device.is_gpu else "fused" if can_fuse and pays and not task.overrides.objective else unfused
    return replace(config, train=fill(config.train, kernels=kernels))


def _widens_losslessly(config: TrainConfig) -> bool:
    """Whether the base is large, is stored in bfloat16, and can be held so while it computes in float32."""
    model = config.model
    if not (config.init and model.kind and count_parameters(model) >= _MIN_BFLOAT16_BASE_ON_CPU):
        return False
    return get_family(model.kind).network_class().widens_matrices and locate(config.init).is_bfloat16


def _choose_batches(config: TrainConfig, device: Device, length: int, usual_tokens: int) -> TrainConfig:
    """Split a batch among up to eight workers, and further if the micro-batches would not fit the device."""
    loop = config.train
    size = loop.batch_size or max(1, (loop.batch_tokens or usual_tokens) // length)
    least_tokens = _MIN_MICRO_BATCH_TOKENS_ON_GPU if device.is_gpu else _MIN_MICRO_BATCH_TOKENS_ON_CPU
    largest = ceil_div(size, min(_MAX_MICRO_BATCHES, max(1, size * length // least_tokens)))
    if not device.is_gpu:
        largest = min(largest, _largest_on_cpu(config.model, bool(loop.recompute)))
    loop = fill(loop, batch_size=None if loop.batch_tokens else size)

    def planned(micro_batch_size: int, recompute: bool) -> TrainConfig:
        return replace(config, train=fill(loop, micro_batch_size=micro_batch_size, recompute=recompute))

    recompute = is_transformer(config.model) and not _fits(planned(1, False), device)
    most = bisect.bisect(range(1, largest + 1), False, key=lambda each: not _fits(planned(each, recompute), device))
    return planned(max(1, most), recompute)


def _largest_on_cpu(model: ModelConfig, recompute: bool) -> int:
    """Larger micro-batches would be no faster, and would leave less memory for further workers."""
    layers, width = model.layers or 4, model.width or 256  # A user's own network counts as a small one.
    per_token = width * (100 + 4 * layers if recompute else 100 * layers) + 12 * (model.vocab_size or 0)
    return max(1, int(_MAX_ACTIVATION_BYTES_ON_CPU / (per_token * (model.context or 1))))


def _fits(config: TrainConfig, device: Device) -> bool:
    """Whether one worker alone would fit."""
    estimate = estimate_memory(config, device)
    if not device.is_gpu and config.train.base_dtype == "bfloat16":
        # Activations should not take back the memory that the base has saved.
        weights = max(estimate.parts["weights"], 2 * _MIN_BFLOAT16_BASE_ON_CPU)
        if micro_batch_bytes(config, device) > weights / 4:
            return False
    return estimate.peak <= USABLE_MEMORY * device.memory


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
        bare = Schedule(replace(schedule, warmup_steps=0, decay_share=None), steps)
        if schedule.stable_steps is None:
            room = bare.decay_start
        else:
            room = steps - bare.decay_end if schedule.decay_steps else (steps - bare.decay_start) // 2
    warmup = 0 if schedule.kind == "cosine" else min(usual_warmup, room)
    return Schedule(fill(schedule, warmup_steps=warmup), steps).config


def _round_up(value: float) -> int:
    """The next of 10, 20, 50, 100, 200, 500, ..."""
    return next(digit * 10**power for power in range(1, 20) for digit in (1, 2, 5) if digit * 10**power >= value)
