"""Settings of the training data and its loading."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenloom.core.errors import require, require_integer
from tokenloom.core.registry import TaskKind
from tokenloom.core.resume_rules import by_content, fixed, free
from tokenloom.robot.config import RobotConfig


@dataclass(frozen=True)
class SourceConfig:
    """One source of a data mixture."""

    path: str
    """The file, folder or glob of this source."""
    weight: float = 1.0
    """This source's share of the mixture, relative to the weights of the others."""
    column: str | None = None
    """The column or field that holds this source's text. Default: data.column."""
    encoding: str | None = None
    """The text encoding of this source's files. Default: data.encoding."""
    actions: tuple[str, ...] = ()
    """The keys or columns that hold this source's robot actions. Default: data.actions."""
    states: tuple[str, ...] = ()
    """The keys or columns that hold this source's robot states. Default: data.states."""
    robot: RobotConfig | None = None
    """The robot of this source, in place of the `robot` section."""

    def __post_init__(self) -> None:
        require(self.weight > 0, f"The weight of {self.path} in data.mix must be above 0.")


@dataclass(frozen=True)
class DataConfig:
    """The training data."""

    path: str | None = by_content(None)
    """The training data: a file, folder or glob of text, Markdown, JSON, JSON Lines, CSV, TSV or Parquet, or of robot
    episodes."""
    kind: TaskKind | None = fixed(None, automatic=True)
    """What the data holds, which decides the task: text for pretraining, chat for SFT, preference for DPO, or robot for
    imitation learning. Default: detected from the files."""
    column: str | None = by_content(None)
    """The column or field that holds the text. Default: detected from its name and its content."""
    encoding: str | None = by_content(None)
    """The text encoding of the data files, such as cp1252. Default: detected, with a warning if it is not UTF-8."""
    actions: tuple[str, ...] = by_content(())
    """The keys or columns that hold a robot's actions, or glob patterns of them. Default: the usual names of each
    format."""
    states: tuple[str, ...] = by_content(())
    """The keys or columns that hold a robot's states, or glob patterns of them. Default: the usual names of each
    format."""
    mix: tuple[SourceConfig, ...] = fixed(())
    """A data mixture in place of data.path: several sources, each with a path and a weight."""
    validation: float | None = fixed(None, automatic=True)
    """The fraction of the data to hold out as the validation split. Default: a tenth, but at most about 16 MB of text
    or 2,000 chats."""
    packing: Literal["windows", "documents"] = fixed("windows")
    """Sequence packing for pretraining: windows cuts the joined text into fixed lengths, and documents keeps documents
    apart and buckets them by length."""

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
    """The data loader. None of its settings changes the result."""

    workers: int = free(0)
    """The data loader processes of each training worker. Only slow data sets need any."""
    prefetch: int = free(2)
    """The number of steps that each data loader process loads ahead."""
    pin_memory: bool = free(True)
    """Load batches into pinned memory when training on CUDA."""

    def __post_init__(self) -> None:
        require_integer("loader.workers", self.workers, 0)
        require_integer("loader.prefetch", self.prefetch)
