"""The settings of a run. A setting that is None is chosen from the data, stored, and reported."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenloom.checkpoint.config import CheckpointConfig
from tokenloom.checkpoint.rules import StrPath
from tokenloom.control.config import PolicyConfig, RobotConfig
from tokenloom.core import settings
from tokenloom.core.errors import InputError, require, require_integer
from tokenloom.data.config import DataConfig, LoaderConfig
from tokenloom.models.config import LoraConfig, ModelConfig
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


def _require_counts(section: str, config: object, minimum: int, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None:
            require_integer(section + name, value, minimum)


@dataclass(frozen=True)
class LoopConfig:
    """The budget and the batches. Sizes are global: they never depend on the number of workers."""

    steps: int | None = None
    """The budget in steps. Default: from the size of the data."""
    tokens: int | None = None
    """The budget in tokens instead."""
    epochs: float | None = None
    """The budget in epochs instead."""
    steps_per_epoch: int | None = None
    """What counts as an epoch. It does not change the data order. Default: one pass over the data."""
    batch_size: int | None = None
    """Examples in a step. Default: from the size of the model."""
    batch_tokens: int | None = None
    """Tokens in a step instead, padding included."""
    micro_batch_size: int | None = None
    """Examples computed at once. Lower it to save memory, or to have work for more workers."""
    buckets: Literal["auto", "exact"] | tuple[int, ...] = "auto"
    """How examples of varying length are grouped: auto, exact, or the boundaries."""
    remainder: Literal["keep", "drop"] = "keep"
    """What becomes of an epoch's short batches."""
    seed: int = 0
    """Seeds the weights, the data order and dropout."""
    start_epoch: int = 0
    """Skip ahead to this epoch, counted from 0, unless a checkpoint is further on."""
    start_batch: int = 0
    """And to this batch of that epoch."""
    exact: bool = True
    """The same bits on any number of workers. If false: float sums and the fastest kernels."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products; weights stay float32. auto: bfloat16 on a CUDA GPU that has it."""
    compile: bool = False
    """Compile a GPT's blocks. It takes a minute, pays in long runs and on GPUs, and changes the bits."""
    recompute: bool = False
    """Run a GPT's blocks again for the gradient: far less memory for activations, and a third more work."""
    dpo_beta: float = 0.1
    """On preference pairs: the higher, the closer the model stays to the one that it started as."""
    max_skipped: int = 10
    """Stop after this many steps in a row whose gradient is not finite."""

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
    """How gradients become updates."""

    kind: Literal["muon", "adamw"] = "muon"
    """muon: Muon for the hidden matrices and AdamW for the rest. adamw: AdamW for all."""
    lr: float | None = None
    """The peak rate. Muon's updates are scaled to AdamW's size. Default: from the width, or low for fine-tuning."""
    weight_decay: float = 0.1
    """Decoupled decay of the matrices and embeddings."""
    beta1: float = 0.9
    """Momentum, in both optimizers."""
    beta2: float = 0.95
    """AdamW's averaging of squared gradients."""
    clip: float = 1.0
    """The greatest norm of the gradient. 0: no clipping."""

    def __post_init__(self) -> None:
        require(self.lr is None or self.lr > 0, "optimizer.lr must be above 0.")
        require(min(self.weight_decay, self.clip) >= 0, "optimizer.weight_decay and clip cannot be negative.")
        require(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "optimizer.beta1 and beta2 must be in [0, 1).")


@dataclass(frozen=True)
class ValidationConfig:
    """Measuring on held-out data during the run, and stopping early."""

    every: int | None = None
    """Validate every so many steps, and at the end. 0: at the end alone. Default: about ten times."""
    tokens: int | None = None
    """The size of the fixed subset that is used. Default: that of eight batches, at least 16,384."""
    patience: int = 0
    """Stop after this many validations in a row without a new best. 0: never."""
    min_delta: float = 0.0
    """How far the loss must fall to reset that count."""

    def __post_init__(self) -> None:
        _require_counts("validation.", self, 0, "every", "patience")
        _require_counts("validation.", self, 1, "tokens")
        require(self.min_delta >= 0, "validation.min_delta cannot be negative.")


@dataclass(frozen=True)
class SamplesConfig:
    """Text written at each validation, to read as the model learns."""

    prompts: tuple[str, ...] = ()
    """Fixed prompts. Default: `count` of them, drawn from the data."""
    count: int = 1
    """How many prompts to draw. 0: no samples."""
    tokens: int = 64
    """The length of a sample."""
    temperature: float = 0.8
    """0 is greedy."""

    def __post_init__(self) -> None:
        _require_counts("samples.", self, 0, "count", "tokens")
        require(self.temperature >= 0, "samples.temperature cannot be negative.")


@dataclass(frozen=True)
class RolloutConfig:
    """Episodes of a policy in a Gymnasium environment, at each validation. They log `rollout_score`."""

    env: str | None = None
    """The environment's id, such as gym_pusht/PushT-v0. Default: no rollouts."""
    options: str = "{}"
    """Arguments of `gymnasium.make`, as JSON."""
    episodes: int = 20
    """How many."""
    seed: int = 1_000_000
    """That of the first. The others count up from it."""
    max_steps: int | None = None
    """The longest episode. Default: the environment's limit."""
    task: str | None = None
    """The task's text, for a policy that has learned several."""
    robot: str | None = None
    """The robot's name, for a policy that has several."""
    command: tuple[float, ...] = ()
    """The action to start from, for an absolute policy with no matching state columns."""

    def __post_init__(self) -> None:
        _require_counts("rollout.", self, 1, "episodes", "max_steps")
        _require_counts("rollout.", self, 0, "seed")
        try:
            require(isinstance(json.loads(self.options), dict), "it is not an object")
        except ValueError as error:
            raise InputError(f'rollout.options must be JSON, such as {{"name": 1}}: {error}.') from None


@dataclass(frozen=True)
class TrackingConfig:
    """Where the metrics go, beside metrics.jsonl. These need the `track` extra."""

    tensorboard: bool = False
    """Write TensorBoard's event files to tensorboard/ in the run's folder."""
    wandb: Literal["off", "offline", "online"] = "off"
    """Log to Weights & Biases. Only online uses the network; offline writes to wandb/ in the run's folder."""
    project: str | None = None
    """The W&B project. Default: $WANDB_PROJECT, or tokenloom."""


@dataclass(frozen=True)
class TrainConfig:
    """Train a model, or resume the run in --out."""

    out: str | None = None
    """The run's folder."""
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    robot: RobotConfig = RobotConfig()
    policy: PolicyConfig = PolicyConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    train: LoopConfig = LoopConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    validation: ValidationConfig = ValidationConfig()
    samples: SamplesConfig = SamplesConfig()
    rollout: RolloutConfig = RolloutConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    loader: LoaderConfig = LoaderConfig()
    tracking: TrackingConfig = TrackingConfig()
    init: str | None = None
    """Start a new run, at step 0, from this model's weights and tokenizer. It may be a Hugging Face name."""
    resume_from: str | None = None
    """Branch: go on from this checkpoint of another run, with its optimizer state and step."""
    threads: int | None = None
    """CPU threads in each worker. It changes the bits, so a run keeps it. Default: 1."""
    workers: int | None = None
    """Processes to train with. It never changes the result. Default: one for each core or GPU."""
    device: str | None = None
    """cpu, cuda, or another PyTorch device. Default: cuda where there is one."""
    stop_at: int | None = None
    """Save and stop after this step, leaving the schedule as it is."""
    stop_after_minutes: float | None = None
    """Save and stop when this long has passed."""

    def __post_init__(self) -> None:
        require(not (self.init and self.resume_from), "Give init or resume_from, not both.")
        _require_counts("", self, 1, "threads", "workers", "stop_at")
        limit = self.stop_after_minutes
        require(limit is None or limit > 0, "stop_after_minutes must be above 0.")

    @classmethod
    def from_toml(cls, path: StrPath) -> "TrainConfig":
        """Read a settings file. An unknown key is refused with the nearest right one."""
        return settings.read_toml(cls, Path(path))

    def override(self, changes: Mapping[str, Any]) -> "TrainConfig":
        """A copy with dotted keys changed, such as {"model.layers": 2}.

        A change replaces its alternatives: a budget in tokens takes the place of one in steps.
        """
        return settings.override(self, changes, _ALTERNATIVES)
