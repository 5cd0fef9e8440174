"""Settings of saving, keeping and choosing checkpoints."""

from dataclasses import dataclass

from tokenloom.checkpoint.rules import Rule
from tokenloom.core.errors import require, require_integer


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save and what to keep. A run also saves at its best, its end and any stop."""

    every: int = 0
    """Save every so many steps. 0: never by steps."""
    every_epochs: int = 0
    """Save every so many epochs. 0: never by epochs."""
    every_minutes: float = 5.0
    """Save when this long has passed since the last save. 0: never by time."""
    keep: int = 3
    """Keep this many of the latest, beside the best and those that the rules below pick. 0: all."""
    keep_every: int = 0
    """Save and keep for good each step that is a multiple of this."""
    resume: str = "latest"
    """The rule for resuming: latest, best, best:METRIC[:max], step:N, epoch:N or a path."""
    test: str = "latest"
    """The rule that `eval` follows."""
    deploy: str = "latest"
    """The rule that `generate` and `load` follow."""
    search: tuple[str, ...] = ()
    """Folders in which to look for a rule's relative path. Default: the run's own."""

    def __post_init__(self) -> None:
        for name in ("every", "every_epochs", "keep", "keep_every"):
            require_integer(f"checkpoint.{name}", getattr(self, name), 0)
        require(self.every_minutes >= 0, "checkpoint.every_minutes cannot be negative.")
        for rule in (self.resume, self.test, self.deploy):
            Rule.parse(rule)
