"""Which changes of settings a run can take, and from which checkpoint it then goes on."""

from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.retention import first_intact
from tokenloom.checkpoint.rules import Rule
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import flatten, from_dict, to_dict
from tokenloom.schedules.curves import Schedule
from tokenloom.storage.run_folder import RunFolder, is_run

# Settings of one launch. They are never stored, and so never inherited.
_OF_LAUNCH = ("workers", "device", "stop_at", "stop_after_minutes")
# Settings that are chosen automatically. A later launch that leaves one out keeps the stored choice.
_AUTOMATIC = (
    *(
        "model.",
        "tokenizer.",
        "policy.",
        "data.kind",
        "data.validation",
        "threads",
        "optimizer.lr",
        "schedule.warmup_steps",
    ),
    *("train.steps", "train.batch_", "train.micro_batch_size", "validation.every", "validation.tokens"),
)
# Settings that cannot change the weights. Where the text and the tokenizer lie is among them,
# since what they hold is checked by fingerprint. The budget is checked against the schedule.
_HARMLESS = (
    *_OF_LAUNCH,
    *("init", "resume_from", "samples.", "checkpoint.", "loader.", "tracking.", "validation.", "model.size"),
    *("data.column", "data.encoding", "tokenizer.path", "tokenizer.eot_token"),
    *("rollout.", "policy.execute", "policy.temperature", "robot.low", "robot.high", "robot.space"),
    *("data.actions", "data.states", "train.steps", "train.start_", "train.max_skipped"),
)

_EXTRA = {
    "config": {"model": {"context": int}},
    "progress": dict,
    "data": {"fingerprint": str, "size": str},
    "environment": {"*": str},
}


def storable(config: TrainConfig) -> TrainConfig:
    return config.override(dict.fromkeys(_OF_LAUNCH))


def stored_config(checkpoint: Checkpoint) -> TrainConfig:
    require("config" in checkpoint.extra, f"{checkpoint.path} was not saved by a tokenloom run. Try --init.")
    return from_dict(TrainConfig, checkpoint.extra["config"])


def settings_to_continue(out: str | None, resume_from: str | None) -> TrainConfig:
    """The settings of the run in `out`, or else of the one to branch from, or else the defaults."""
    folder = RunFolder(Path(out or "").expanduser())
    if out and is_run(folder.path) and folder.config.exists():
        return TrainConfig.from_toml(folder.config)
    return stored_config(branch_point(resume_from)) if resume_from else TrainConfig()


def branch_point(resume_from: str) -> Checkpoint:
    path = Path(resume_from).expanduser()
    checkpoint = locate(path, "latest" if is_run(path) else None).checkpoint
    if checkpoint is None:
        raise InputError(f"{path} holds weights alone, and --resume-from needs a full checkpoint. Use --init.")
    return checkpoint


def inherit(given: TrainConfig, stored: TrainConfig) -> TrainConfig:
    """`given`, with the stored value of each automatic setting that it leaves out."""
    automatic = {key: value for key, value in flatten(to_dict(stored)).items() if key.startswith(_AUTOMATIC)}
    if given.optimizer.kind != stored.optimizer.kind:
        del automatic["optimizer.lr"]
    if given.tokenizer.path or given.tokenizer.kind not in (None, stored.tokenizer.kind):
        automatic = {key: value for key, value in automatic.items() if not key.startswith("tokenizer.")}
    return TrainConfig().override(automatic).override(to_dict(given))


def differences(old: TrainConfig, new: TrainConfig) -> list[str]:
    """A line for each setting that differs and can change the weights."""
    return [line for line in disagreements(old, new) if not line.startswith(_HARMLESS)]


def disagreements(old: TrainConfig, new: TrainConfig) -> list[str]:
    """A line for each setting that differs, other than in where the files lie."""
    before, after = _placeless(old), _placeless(new)
    return [
        f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]


def refusal(checkpoint: Checkpoint, changes: list[str]) -> InputError:
    return InputError(
        "\n  ".join([f"{checkpoint.path.parent.parent} holds a run that differs from this one:", *changes])
        + "\nNothing was changed. Undo that to resume, or give a new --out to start afresh.\n"
        f"To go on from its weights with the change, branch: --resume-from {checkpoint.path} --out NEW_FOLDER"
    )


def rewind_point(folder: RunFolder, checkpoint: Checkpoint, new: TrainConfig) -> Checkpoint:
    """The checkpoint to go on from: this one, unless the new budget would change its past rates."""
    old = stored_config(checkpoint)
    before, after = Schedule(old.schedule, old.train.steps), Schedule(new.schedule, new.train.steps)
    assert before.total_steps and after.total_steps
    if before == after:
        return checkpoint
    change = f"train.steps: {before.total_steps} -> {after.total_steps}"
    if after.total_steps < checkpoint.step:
        raise refusal(checkpoint, [f"{change}, but {checkpoint.step} steps are taken"])
    same = next((step for step in range(checkpoint.step) if before(step) != after(step)), checkpoint.step)
    if same == checkpoint.step:
        return checkpoint
    longer = old.schedule.kind == "warmup_stable_decay" and after.total_steps > before.total_steps
    if longer and before.decay_start <= same:
        if start := first_intact(folder.checkpoints, Rule("step", before.decay_start)):
            return start
        raise refusal(checkpoint, [f"{change}, but step {before.decay_start}, where the decay began, is gone"])
    raise refusal(checkpoint, [f"{change}, which would change the rates already used from step {same + 1} on"])


def _placeless(config: TrainConfig) -> dict[str, Any]:
    weights = [f"weight {source.weight}" for source in config.data.mix]
    return flatten(to_dict(config)) | {"out": None, "data.path": None, "data.mix": weights}
