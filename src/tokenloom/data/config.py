"""Settings of the training data and its loading."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenloom.control.config import RobotConfig
from tokenloom.core.errors import require, require_integer


@dataclass(frozen=True)
class SourceConfig:
    """One source of a mixture."""

    path: str
    """A file, folder or glob."""
    weight: float = 1.0
    """Its share of the mixture, relative to the others."""
    column: str | None = None
    """The field that holds the text. Default: the obvious one."""
    encoding: str | None = None
    """The encoding of its files. Default: detected."""
    actions: tuple[str, ...] = ()
    """Robot data: the keys or columns of its actions."""
    states: tuple[str, ...] = ()
    """And of its states."""
    robot: RobotConfig | None = None
    """Its robot, in place of the `robot` section."""

    def __post_init__(self) -> None:
        require(self.weight > 0, f"The weight of {self.path} in data.mix must be above 0.")


@dataclass(frozen=True)
class DataConfig:
    """What to train on."""

    path: str | None = None
    """A file, folder or glob: of text, Markdown, JSON, JSON Lines, CSV, TSV or Parquet, or of robot episodes."""
    kind: Literal["text", "chat", "preference", "robot"] | None = None
    """What the files hold. Default: detected."""
    column: str | None = None
    """The column or field that holds the text. Default: the obvious one."""
    encoding: str | None = None
    """The encoding of the files, such as cp1252. Default: detected."""
    actions: tuple[str, ...] = ()
    """Robot data: the keys or columns of the actions, or patterns of them. Default: the usual ones."""
    states: tuple[str, ...] = ()
    """And of the states."""
    mix: tuple[SourceConfig, ...] = ()
    """Several sources instead of one path, each with a path and a weight."""
    validation: float | None = None
    """The share to hold out. Default: a tenth, and of text no more than about 16 MB."""
    packing: Literal["windows", "documents"] = "windows"
    """Train on fixed windows of the joined text, or on whole documents bucketed by length."""

    def __post_init__(self) -> None:
        require(not (self.path and self.mix), "Give data.path or data.mix, not both.")
        share = self.validation or 0
        require(0 <= share < 1, f"data.validation is a share of the data, in [0, 1), not {share}.")

    @property
    def sources(self) -> tuple[SourceConfig, ...]:
        """Each with the settings of this section that it lacks."""
        names = "column", "encoding", "actions", "states"
        return tuple(
            replace(source, **{name: getattr(source, name) or getattr(self, name) for name in names})
            for source in ((SourceConfig(self.path),) if self.path else self.mix)
        )


@dataclass(frozen=True)
class LoaderConfig:
    """How examples are fetched. None of this changes the result."""

    workers: int = 0
    """Processes that load examples for each training worker. Only slow data sets need any."""
    prefetch: int = 2
    """Steps that each of those processes loads ahead."""
    pin_memory: bool = True
    """Load into pinned memory when training on CUDA."""

    def __post_init__(self) -> None:
        require_integer("loader.workers", self.workers, 0)
        require_integer("loader.prefetch", self.prefetch)
