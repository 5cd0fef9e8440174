"""The settings of a run as the user gives them. One that is None is chosen from the data, stored, and reported."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.rules import StrPath
from tokenloom.config.other_trainers import refuse_foreign_names
from tokenloom.core import settings
from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.core.resume_rules import by_content, fixed, free, per_launch, permanent
from tokenloom.core.toml import parse_toml
from tokenloom.data.config import DataConfig, LoaderConfig
from tokenloom.models.config import LoraConfig, ModelConfig
from tokenloom.robot.config import PolicyConfig, RobotConfig
from tokenloom.robot.vision.config import VisionConfig
from tokenloom.schedules.curves import ScheduleConfig
from tokenloom.text.config import TokenizerConfig

_ALTERNATIVES: list[dict[str, Any]] = [
    {"train.steps": None, "train.tokens": None, "train.epochs": None},
    {"train.batch_size": None, "train.batch_tokens": None},
    {"tokenizer.kind": None, "tokenizer.path": None},
    {"data.path": None, "data.mix": ()},
    {"robot.space": None, "robot.tolerance": ()},
    {"init": None, "resume_from": None},
]

# A scheme of two letters or more, unlike a drive. `Path` leaves one of the slashes, and fsspec chains with "::".
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def refuse_url_as_out(out: StrPath | None) -> None:
    """The message does not repeat the URL, which may hold credentials."""
    require(
        not _URL.match(str(out)),
        "--out must be a local folder, not a URL. To keep a run in object storage, give a local --out and "
        "--checkpoint.mirror URL. A prepared store is a plain folder, which any tool can copy there.",
    )


def _require_counts(section: str, config: object, minimum: int, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None:
            require_integer(section + name, value, minimum)


@dataclass(frozen=True)
class LoopConfig:
    """The training budget, the batch sizes and the precision. Sizes are global: they never depend on the number of
    workers."""

    steps: int | None = free(None, automatic=True)
    """The training budget in optimizer steps. Default: chosen from the size of the data."""
    tokens: int | None = free(None)
    """The training budget in tokens, in place of train.steps."""
    epochs: float | None = free(None)
    """The training budget in epochs, in place of train.steps."""
    steps_per_epoch: int | None = free(None, automatic=True)
    """The number of steps that counts as an epoch. It does not change the data order. Default: one pass over the
    data."""
    batch_size: int | None = fixed(None, automatic=True)
    """The global batch size: the examples in one optimizer step, over all workers. Default: chosen from the size of the
    model."""
    batch_tokens: int | None = fixed(None, automatic=True)
    """The global batch size in tokens, padding included, in place of train.batch_size."""
    micro_batch_size: int | None = fixed(None, automatic=True)
    """Gradient accumulation: the examples in one forward and backward pass. Lower it to save memory, or to have work
    for more workers. Default: up to eight micro-batches a step, and more if the device's memory calls for that."""
    buckets: Literal["auto", "exact"] | tuple[int, ...] = fixed("auto")
    """Length bucketing for examples of varying length: auto, exact (one length in a batch), or a list of upper
    boundaries."""
    remainder: Literal["keep", "drop"] = fixed("keep")
    """Whether to keep or drop the incomplete batches of an epoch."""
    seed: int = fixed(0)
    """The random seed of the initial weights, the data order and dropout."""
    start_epoch: int = free(0)
    """Skip ahead to this epoch, counted from 0, unless a checkpoint is further on."""
    start_batch: int = free(0)
    """Skip ahead to this batch of train.start_epoch, counted from 0."""
    exact: bool = fixed(True)
    """Deterministic training: the weights are the same, bit for bit, on any number of workers. If false, gradients are
    summed as floats and the fastest kernels are used."""
    precision: Literal["auto", "float32", "bfloat16"] = fixed("auto")
    """Mixed precision: the dtype of matmuls under autocast. Weights stay float32. With auto, it is bfloat16 on a CUDA
    GPU that supports that, and under the fused kernels on a CPU that is fast at it."""
    compile: bool = fixed(False)
    """Compile each transformer block with torch.compile. It takes a minute, pays off in long runs and on GPUs, and
    changes the rounding of the results."""
    recompute: bool | None = free(None, automatic=True)
    """Activation checkpointing (gradient checkpointing): recompute each transformer block in the backward pass, which
    saves memory for a third more compute and changes no result. Default: true only if one example would not fit
    otherwise."""
    dpo_beta: float = fixed(0.1)
    """The beta of DPO. The higher it is, the closer the model stays to the reference model that it started as."""
    max_skipped: int = free(10)
    """Stop the run after this many steps in a row whose gradient is not finite. Each such step is skipped."""
    base_dtype: Literal["float32", "bfloat16"] | None = fixed(None, automatic=True)
    """The dtype that holds the frozen base of a LoRA. bfloat16 takes half the memory. Default: bfloat16 on a GPU
    under that precision, and on a CPU for a GPT of 400M parameters or more that is stored so. Otherwise float32."""
    kernels: Literal["fused", "plain", "onednn"] | None = fixed(None, automatic=True)
    """The kernels on a CPU: fused ones for a GPT, PyTorch's plain ones, or those with oneDNN for float32 matmuls.
    Default: fused where they apply and pay, and otherwise onednn on AMD with AVX-512, and plain elsewhere."""
    recipe: Literal["tuned", "classic"] | None = fixed(None, automatic=True)
    """The initial weights, Muon's iteration, and the defaults of the network's shape and of the optimizer. Default:
    tuned for pretraining a new, untied GPT of up to 30M parameters with Muon on enough text, and otherwise classic."""

    def __post_init__(self) -> None:
        budgets = [name for name in ("steps", "tokens", "epochs") if getattr(self, name) is not None]
        require(len(budgets) <= 1, f"Give one budget, not both train.{' and train.'.join(budgets)}.")
        require(self.dpo_beta > 0, "train.dpo_beta must be above 0.")
        require(self.epochs is None or self.epochs > 0, "train.epochs must be above 0.")
        require(not (self.batch_size and self.batch_tokens), "Give train.batch_size or batch_tokens, not both.")
        _require_counts("train.", self, 1, "steps", "tokens", "steps_per_epoch", "max_skipped")
        _require_counts("train.", self, 1, "batch_size", "batch_tokens", "micro_batch_size")
        _require_counts("train.", self, 0, "seed", "start_epoch", "start_batch")


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer and its hyperparameters."""

    kind: Literal["muon", "adamw"] | None = permanent(None, automatic=True)
    """The optimizer: muon uses Muon for the hidden matrices and AdamW for the rest, and adamw uses AdamW for all.
    Default: muon. LoRA always takes adamw."""
    lr: float | None = fixed(None, automatic=True)
    """The peak learning rate. Muon's updates are scaled to AdamW's size, so one rate serves both. Default: chosen from
    the model's width, and lower for fine-tuning."""
    weight_decay: float | None = fixed(None, automatic=True)
    """The decoupled weight decay of matrices and embeddings. Norms and biases get none. Default: 0.1, or under the
    tuned recipe chosen from the size of the data."""
    beta1: float | None = fixed(None, automatic=True)
    """The momentum of Muon, and the beta1 of AdamW. Default: 0.9, or 0.8 under the tuned recipe."""
    beta2: float | None = fixed(None, automatic=True)
    """The beta2 of AdamW: the decay of its average of squared gradients. Default: 0.95, or 0.99 under the tuned
    recipe."""
    clip: float = fixed(1.0)
    """Gradient clipping: the largest global norm of the gradient. 0 turns clipping off."""
    lr_multipliers: tuple[str, ...] = fixed(())
    """Learning-rate multipliers by parameter name, each as PATTERN=FACTOR, such as embed_tokens=10 or
    'layers.*.mlp=0.5'. The first pattern that occurs in a name applies, in place of the three factors below."""
    embedding_lr_factor: float | None = fixed(None, automatic=True)
    """A factor on the learning rate of the token embeddings. Default: 1, or that of the tuned recipe."""
    head_lr_factor: float | None = fixed(None, automatic=True)
    """A factor on the learning rate of an untied output layer. Default: 1, or that of the tuned recipe."""
    norm_lr_factor: float | None = fixed(None, automatic=True)
    """A factor on the learning rate of norms and biases. Default: 1, or that of the tuned recipe."""

    def with_classic_defaults(self) -> "OptimizerConfig":
        factors = dict.fromkeys(("embedding_lr_factor", "head_lr_factor", "norm_lr_factor"), 1.0)
        return settings.fill(self, weight_decay=0.1, beta1=0.9, beta2=0.95, **factors)

    @property
    def multipliers(self) -> dict[str, float]:
        """`lr_multipliers` by pattern."""
        factors = settings.assignments("optimizer.lr_multipliers", self.lr_multipliers, "embed_tokens=10")
        try:
            return {pattern: float(factor) for pattern, factor in factors.items()}
        except ValueError as error:
            raise InputError(f"Each factor in optimizer.lr_multipliers must be a number: {error}.") from None

    def __post_init__(self) -> None:
        sound = all(0 <= factor < math.inf for factor in self.multipliers.values())
        require(sound, "Each factor in optimizer.lr_multipliers must be finite, and at least 0.")
        require(self.lr is None or self.lr > 0, "optimizer.lr must be above 0.")
        for name in ("weight_decay", "clip", "embedding_lr_factor", "head_lr_factor", "norm_lr_factor"):
            require((getattr(self, name) or 0) >= 0, f"optimizer.{name} cannot be negative.")
        are_sound = all(beta is None or 0 <= beta < 1 for beta in (self.beta1, self.beta2))
        require(are_sound, "optimizer.beta1 and beta2 must be in [0, 1).")


@dataclass(frozen=True)
class ValidationConfig:
    """Validation on held-out data during the run, and early stopping."""

    every: int | None = free(None, automatic=True)
    """Validate every this many steps, and at the end. With 0, validate only at the end. Default: about ten times in a
    run."""
    tokens: int | None = free(None, automatic=True)
    """The tokens in the fixed subset of the validation split that is scored during the run. Default: eight batches, and
    at least 16,384."""
    patience: int = free(0)
    """Early stopping: stop after this many validations in a row without a new best loss. 0 turns it off."""
    min_delta: float = free(0.0)
    """How far the validation loss must fall to count as a new best for early stopping."""

    def __post_init__(self) -> None:
        _require_counts("validation.", self, 0, "every", "patience")
        _require_counts("validation.", self, 1, "tokens")
        require(self.min_delta >= 0, "validation.min_delta cannot be negative.")


@dataclass(frozen=True)
class SamplesConfig:
    """Text that is generated at each validation, to read as the model learns."""

    prompts: tuple[str, ...] = free(())
    """The prompts to generate samples from at each validation. Default: samples.count prompts drawn from the data."""
    count: int = free(1)
    """How many sample prompts to draw from the data. 0 draws none."""
    tokens: int = free(64)
    """The most new tokens in a sample."""
    temperature: float = free(0.8)
    """The sampling temperature of the samples. 0 is greedy decoding."""

    def __post_init__(self) -> None:
        _require_counts("samples.", self, 0, "count", "tokens")
        require(self.temperature >= 0, "samples.temperature cannot be negative.")


@dataclass(frozen=True)
class QuestionsConfig:
    """Your own test of a text model, scored at each validation as `question_accuracy`. It never changes the weights."""

    path: tuple[str, ...] = free(())
    """Files of multiple-choice or exact-match questions: JSON, JSON Lines, CSV or Parquet."""
    encoding: str | None = free(None)
    """The text encoding of those files, such as cp1252. Default: detected."""


@dataclass(frozen=True)
class RolloutConfig:
    """Rollouts of a policy in a Gymnasium environment at each validation. They log `rollout_score`."""

    env: str | None = free(None)
    """The Gymnasium environment to score the policy in, such as gym_pusht/PushT-v0. Default: no rollouts."""
    options: str = free("{}")
    """The keyword arguments of `gymnasium.make`, as a JSON object."""
    episodes: int = free(20)
    """The number of episodes in each rollout."""
    seed: int = free(1_000_000)
    """The seed of a rollout's first episode. The other episodes count up from it."""
    max_steps: int | None = free(None)
    """The most steps in an episode. Default: the environment's time limit."""
    task: str | None = free(None)
    """The task instruction to give a policy that has learned several tasks. Default: the environment's."""
    robot: str | None = free(None)
    """The name of the robot to drive, for a policy that was trained on several."""
    command: tuple[float, ...] = free(())
    """The action in force before the first step, for a policy with absolute actions and no matching state columns."""
    cameras: tuple[str, ...] | None = free(None)
    """Where the environment's observation has each camera of the policy, as CAMERA=KEY. Default: matched by name."""

    @property
    def camera_keys(self) -> dict[str, str]:
        return settings.assignments("rollout.cameras", self.cameras or (), "wrist=pixels.hand")

    def __post_init__(self) -> None:
        _require_counts("rollout.", self, 1, "episodes", "max_steps")
        _require_counts("rollout.", self, 0, "seed")
        try:
            require(isinstance(json.loads(self.options), dict), "it is not an object")
        except ValueError as error:
            raise InputError(f'rollout.options must be JSON, such as {{"name": 1}}: {error}.') from None


@dataclass(frozen=True)
class TrackingConfig:
    """Experiment trackers that get the metrics, beside metrics.jsonl. They need the `track` extra."""

    tensorboard: bool = free(False)
    """Write TensorBoard event files to tensorboard/ in the run folder."""
    wandb: Literal["off", "offline", "online"] = free("off")
    """Log to Weights & Biases. Only online uses the network; offline writes to wandb/ in the run folder."""
    project: str | None = free(None)
    """The Weights & Biases project to log to. Default: $WANDB_PROJECT, or tokenloom."""


@dataclass(frozen=True)
class TrainConfig:
    """Train a model, or resume the run in --out."""

    out: str | None = by_content(None)
    """The run folder, which holds the settings, metrics and checkpoints. If it holds a run, that run is resumed."""
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    robot: RobotConfig = RobotConfig()
    policy: PolicyConfig = PolicyConfig()
    vision: VisionConfig = field(default=VisionConfig(), kw_only=True)
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    train: LoopConfig = LoopConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    validation: ValidationConfig = ValidationConfig()
    samples: SamplesConfig = SamplesConfig()
    questions: QuestionsConfig = field(default=QuestionsConfig(), kw_only=True)
    rollout: RolloutConfig = RolloutConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    loader: LoaderConfig = LoaderConfig()
    tracking: TrackingConfig = TrackingConfig()
    init: str | None = free(None)
    """Fine-tune: start a new run at step 0 from this model's weights and tokenizer. It may be a run, a checkpoint, or a
    Hugging Face folder, name or NAME@REVISION."""
    resume_from: str | None = free(None)
    """Branch: start a new run from this checkpoint of another run, with its optimizer state and its step."""
    threads: int | None = fixed(None, automatic=True)
    """The CPU threads of each worker. The number changes the rounding of the results, so a run keeps it. Default: 1."""
    workers: int | None = per_launch(None)
    """The number of data-parallel processes. It never changes the result. Default: one for each core or GPU."""
    device: str | None = per_launch(None)
    """The device to train on: cpu, cuda, or another PyTorch device. Default: cuda where there is one."""
    stop_at: int | None = per_launch(None)
    """Save a checkpoint and stop after this step, leaving the learning-rate schedule as it is."""
    stop_after_minutes: float | None = per_launch(None)
    """Save a checkpoint and stop after this many minutes."""
    worker_timeout_minutes: float | None = per_launch(None)
    """End the run when a worker has been frozen, or stuck in one micro-batch, for this many minutes. Preparing data,
    saving, rollouts and callbacks may take any time. Default: 10."""
    check_memory: bool | None = per_launch(None)
    """Refuse to start a run whose estimated memory is more than the machine or its GPU has. Default: true."""

    def __post_init__(self) -> None:
        refuse_url_as_out(self.out)
        require(not (self.init and self.resume_from), "Give init or resume_from, not both.")
        _require_counts("", self, 1, "threads", "workers", "stop_at")
        for name in ("stop_after_minutes", "worker_timeout_minutes"):
            limit = getattr(self, name)
            require(limit is None or limit > 0, f"{name} must be above 0.")

    @classmethod
    def from_toml(cls, path: StrPath) -> "TrainConfig":
        """Read a settings file. An unknown key is refused with the nearest right one."""
        table = parse_toml(Path(path))
        try:
            refuse_foreign_names(settings.flatten(table))
            return settings.from_dict(cls, table)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def override(self, changes: Mapping[str, Any]) -> "TrainConfig":
        """A copy with dotted keys changed, such as {"model.layers": 2}.

        A change replaces its alternatives: a budget in tokens takes the place of one in steps.
        """
        refuse_foreign_names(settings.flatten(changes))
        return settings.override(self, changes, _ALTERNATIVES)
