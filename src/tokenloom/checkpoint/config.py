"""Settings of saving, keeping and choosing checkpoints."""

from dataclasses import dataclass

from tokenloom.checkpoint.rules import Rule
from tokenloom.core.errors import require, require_integer
from tokenloom.core.resume_rules import free
from tokenloom.storage.remote import check_url


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save checkpoints and which to keep. A run also saves at its best validation loss, at its end and at any
    stop."""

    every: int = free(0)
    """Save a checkpoint every this many steps. 0 turns that off."""
    every_epochs: int = free(0)
    """Save a checkpoint every this many epochs. 0 turns that off."""
    every_minutes: float = free(5.0)
    """Save a checkpoint when this many minutes have passed since the last one. 0 turns that off."""
    keep: int = free(3)
    """Keep this many of the latest checkpoints, beside the best one and those that a rule picks. 0 keeps all."""
    keep_every: int = free(0)
    """Save a checkpoint at each multiple of this step count, and never delete it. 0 turns that off."""
    resume: str = free("latest")
    """The rule that picks the checkpoint to resume from: latest, best, best:METRIC[:max], step:N, epoch:N or a path."""
    test: str = free("latest")
    """The rule that picks the checkpoint for `tokenloom eval`."""
    deploy: str = free("latest")
    """The rule that picks the checkpoint for `generate`, `serve`, `export` and `load`."""
    search: tuple[str, ...] = free(())
    """The folders in which to look for a checkpoint that a rule gives as a relative path. Default: the run's own."""
    mirror: str | None = free(None)
    """Copy the checkpoints, settings and metrics to this URL or folder in the background, such as s3://BUCKET/NAME. A
    run whose --out is empty or behind goes on from there. Credentials go in the environment."""
    mirror_wait_seconds: float = free(300.0)
    """The longest wait for the mirror's last upload, when the run ends or is stopped."""

    def __post_init__(self) -> None:
        for name in ("every", "every_epochs", "keep", "keep_every"):
            require_integer(f"checkpoint.{name}", getattr(self, name), 0)
        require(self.every_minutes >= 0, "checkpoint.every_minutes cannot be negative.")
        require(self.mirror_wait_seconds >= 0, "checkpoint.mirror_wait_seconds cannot be negative.")
        check_url(self.mirror or "")
        for rule in (self.resume, self.test, self.deploy):
            Rule.parse(rule)
