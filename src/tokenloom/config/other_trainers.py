"""What other trainers call our settings. The error for a foreign name and docs/other-trainers.md both come from here.

A foreign name is refused, never translated: several of them mean something slightly different from ours.
"""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom.core.errors import require
from tokenloom.core.settings import normalize_key

TRAINERS = ("Hugging Face", "nanoGPT", "LeRobot")


class Row(NamedTuple):
    """One of our settings and its names elsewhere. Spaces separate several names in one trainer."""

    ours: str
    hugging_face: str
    """The names in the Trainer's arguments, in TRL and in peft."""
    nanogpt: str
    lerobot: str
    advice: str = ""
    """How to convert a value, where the meanings differ. Backticks mark our settings."""

    def names(self) -> dict[str, list[str]]:
        """Return the names of this setting in each trainer."""
        return dict(zip(TRAINERS, map(str.split, (self.hugging_face, self.nanogpt, self.lerobot)), strict=True))


_BATCH = (
    "Our batch size is global. Set `train.micro_batch_size` to their batch size per device, and `train.batch_size` to "
    "that x gradient accumulation steps x devices. For nanoGPT, leave out the devices: its steps already count them."
)
_SCHEDULE = "Their linear, cosine and polynomial are linear_with_warmup, cosine_with_warmup and polynomial_with_warmup."
_RESUME = "Give the run's own folder to resume it. To branch a new run from a checkpoint, add `resume_from`."

TABLE = (
    Row("out", "output_dir", "out_dir", "output_dir"),
    Row("out", "resume_from_checkpoint", "", "resume", _RESUME),
    Row("init", "model_name_or_path", "init_from", "policy.path", "Leave it out to train from scratch or to resume."),
    Row("device", "use_cpu", "device", "policy.device", "It takes a device's name, such as cpu or cuda."),
    Row("data.path", "dataset_name", "dataset", "dataset.repo_id dataset.root", "It takes paths or a Hub name."),
    Row("data.column", "dataset_text_field", "", ""),
    Row("data.validation", "", "", "dataset.eval_split"),
    Row("data.validation_path", "eval_dataset", "", ""),
    Row("tokenizer.chat_template", "chat_template_path", "", ""),
    Row("tokenizer.template_arguments", "chat_template_kwargs", "", "", "Write each as NAME=VALUE."),
    Row("model.kind", "", "", "policy.type", "A policy is a gpt or an lstm over action tokens."),
    Row("model.context", "max_length", "block_size", ""),
    Row("model.layers", "", "n_layer", ""),
    Row("model.heads", "", "n_head", "policy.n_heads"),
    Row("model.width", "", "n_embd", "policy.dim_model"),
    Row("model.dropout", "", "dropout", "policy.dropout"),
    Row("lora.rank", "lora_r r", "", "peft.r"),
    Row("lora.rank", "use_peft", "", "", "A rank above 0, such as 16, turns LoRA on."),
    Row("lora.alpha", "lora_alpha", "", "peft.lora_alpha"),
    Row("lora.dropout", "lora_dropout", "", ""),
    Row("lora.targets", "lora_target_modules target_modules", "", "peft.target_modules"),
    Row("train.steps", "max_steps", "max_iters", "steps"),
    Row("train.epochs", "num_train_epochs", "", ""),
    Row("train.batch_size", "per_device_train_batch_size", "batch_size", "batch_size", _BATCH),
    Row("train.micro_batch_size", "gradient_accumulation_steps", "gradient_accumulation_steps", "", _BATCH),
    Row("train.micro_batch_size", "", "", "accelerator.gradient_accumulation.steps", _BATCH),
    Row("train.precision", "bf16 fp16", "dtype", "policy.use_amp", "It takes bf16, fp32 or auto. There is no fp16."),
    Row("train.compile", "torch_compile", "compile", "policy.compile_model"),
    Row("train.recompute", "gradient_checkpointing activation_checkpointing", "", "policy.gradient_checkpointing"),
    Row("train.seed", "seed", "", "seed"),
    Row("train.dpo_beta", "beta", "", ""),
    Row("optimizer.kind", "optim", "", "optimizer.type", "It takes adamw or muon, which is the default."),
    Row("optimizer.lr", "learning_rate", "learning_rate", "optimizer.lr policy.optimizer_lr"),
    Row("optimizer.weight_decay", "weight_decay", "weight_decay", "optimizer.weight_decay"),
    Row("optimizer.beta1", "adam_beta1", "beta1", ""),
    Row("optimizer.beta2", "adam_beta2", "beta2", ""),
    Row("optimizer.clip", "max_grad_norm", "grad_clip", "optimizer.grad_clip_norm"),
    Row("schedule.kind", "lr_scheduler_type", "", "scheduler.type", _SCHEDULE),
    Row("schedule.warmup_steps", "warmup_steps warmup_ratio", "warmup_iters", "scheduler.num_warmup_steps"),
    Row("schedule.min_lr_ratio", "", "min_lr", "scheduler.decay_lr", "Divide theirs by the peak learning rate."),
    Row("schedule.decay_steps", "", "lr_decay_iters", "", "Ours counts the decay alone, and follows the budget."),
    Row("validation.every", "eval_steps eval_strategy", "eval_interval", "eval_steps env_eval_freq"),
    Row("validation.tokens", "", "eval_iters", "", "Multiply theirs by their batch_size and block_size."),
    Row("checkpoint.every", "save_steps", "", "save_freq"),
    Row("checkpoint.keep", "save_total_limit", "", ""),
    Row("loader.workers", "dataloader_num_workers", "", "num_workers"),
    Row("tracking.wandb", "report_to", "wandb_log", "wandb.enable", "Set it to online, or use `tracking.tensorboard`."),
    Row("tracking.tensorboard", "logging_steps", "log_interval", "log_freq", "metrics.jsonl has every step."),
    Row("tracking.project", "", "wandb_project", "wandb.project"),
    Row("policy.horizon", "", "", "policy.horizon policy.chunk_size"),
    Row("policy.history", "", "", "policy.n_obs_steps"),
    Row("policy.execute", "", "", "policy.n_action_steps"),
    Row("rollout.env", "", "", "env.type", "It takes a Gymnasium id, such as gym_pusht/PushT-v0."),
    Row("rollout.episodes", "", "", "eval.n_episodes"),
)


def refuse_foreign_names(keys: Iterable[str]) -> None:
    """Raise an error that gives our name for each dotted key or --flag that is another trainer's name for a setting."""
    lines = []
    for key, row in itertools.product(keys, TABLE):
        if trainers := _trainers_that_use(normalize_key(key.removeprefix("--")), row):
            advice = f"Did you mean `{row.ours}`? {row.advice}"
            if key.startswith("--"):
                advice = re.sub("`(.+?)`", lambda setting: "--" + setting[1].replace("_", "-"), advice)
            lines.append(f"{key} is a setting of {' and '.join(trainers)}. {advice.replace('`', '')}".strip())
    require(not lines, "\n".join(lines))


def _trainers_that_use(key: str, row: Row) -> list[str]:
    """Return the trainers in which `key` names the setting of this row."""
    if key == row.ours:
        return []
    # People also put a foreign name in a likely section of ours, as in train.learning_rate or lora.r.
    section = row.ours.partition(".")[0]
    spellings = {key, key.removeprefix("train."), key.removeprefix(f"{section}.")}
    return [trainer for trainer, names in row.names().items() if spellings.intersection(names)]
