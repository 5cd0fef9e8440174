"""Settings of the training data and its loading."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tokenloom.core.errors import require, require_integer
from tokenloom.core.registry import TaskKind
from tokenloom.core.resume_rules import by_content, fixed, free
from tokenloom.core.settings import fill
from tokenloom.robot.config import RobotConfig
from tokenloom.sources.io.file_choice import NEWER_FORMATS, VENDORED, FileChoice
from tokenloom.sources.io.hub_names import hub_name
from tokenloom.sources.io.walk import as_paths, name_paths


@dataclass(frozen=True)
class WeightChange:
    """A new weight for a source of a data mixture."""

    step: int
    """The number of steps that are taken before the weight changes."""
    weight: float
    """The source's weight from then on. At 0, the source pauses."""


@dataclass(frozen=True)
class SourceConfig:
    """One source of a data mixture."""

    path: str | tuple[str, ...]
    """The file, folder, glob or Hub data set of this source, or a list of them."""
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
    validation_path: str | tuple[str, ...] | None = None
    """This source's own validation data. Default: a share of the source is held out."""
    prompt_column: str | None = None
    """The column or field that holds this source's prompts. Default: data.prompt_column."""
    answer_column: str | None = None
    """The column or field that holds this source's answers. Default: data.answer_column."""
    rejected_column: str | None = None
    """The column or field that holds this source's rejected answers. Default: data.rejected_column."""
    cameras: tuple[str, ...] | None = None
    """The keys of this source's cameras, in the order of the first source's. Default: data.cameras."""
    name: str | None = None
    """The name of this source in metrics, and in a prepared store of several sources. Default: that of its path."""
    include: tuple[str, ...] = ()
    """The further files to read as text in this source's folders. Default: data.include."""
    exclude: tuple[str, ...] | None = None
    """The files and folders to leave out of this source. Default: data.exclude."""
    weight_changes: tuple[WeightChange, ...] = ()
    """Later weights, such as [{step = 1000, weight = 0.3}]. A resume may add or alter those that are yet to come."""

    def __post_init__(self) -> None:
        _normalize_paths(self)
        require(self.paths, "A source of data.mix has an empty list as its path.")
        where = f"{name_paths(self.paths)} in data.mix"
        weights = [self.weight, *(change.weight for change in self.weight_changes)]
        require(min(weights) >= 0, f"A weight of {where} is negative.")
        steps = [0, *(change.step for change in self.weight_changes)]
        require(
            steps == sorted(set(steps)), f"The steps of the weight_changes of {where} must increase from 1 or more."
        )

    def weight_after(self, steps: int) -> float:
        """The weight in the batch that follows this many steps."""
        return next((change.weight for change in self.weight_changes[::-1] if change.step <= steps), self.weight)

    @property
    def paths(self) -> tuple[str, ...]:
        return as_paths(self.path)

    @property
    def file_choice(self) -> FileChoice:
        exclude = (VENDORED,) if self.exclude is None else self.exclude
        return FileChoice(self.include, exclude, self.column, self.encoding)


@dataclass(frozen=True)
class DataConfig:
    """The training data."""

    path: str | tuple[str, ...] | None = by_content(None)
    """The training data: one or more files, folders or globs of text, Markdown, JSON, JSON Lines, CSV, TSV, Parquet or
    Arrow, or of robot episodes. A data set on the Hugging Face Hub is OWNER/NAME[:SUBSET[:SPLIT]][@REVISION]."""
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
    packing: Literal["windows", "documents"] | None = fixed(None, automatic=True)
    """Sequence packing for pretraining: windows cuts the joined text into fixed lengths, and documents keeps documents
    apart and buckets them by length. Default: windows. Chats are always kept apart."""
    validation_path: str | tuple[str, ...] | None = by_content(None)
    """Your own validation data, in any form of data.path. Nothing is then held out of the training data. Default:
    files that are named as a validation split, if there are any."""
    split_files: bool | None = fixed(None, automatic=True)
    """Recognise split files by name: validate on those such as val.jsonl or dev/, and leave out those such as
    test.jsonl. If false, all are training data. Default: true."""
    prompt_column: str | None = by_content(None)
    """The column or field that holds the prompt, for SFT or DPO on records in no known layout."""
    answer_column: str | None = by_content(None)
    """The column or field that holds the answer, or for DPO the chosen answer, for records in no known layout."""
    rejected_column: str | None = by_content(None)
    """The column or field that holds the rejected answer, for DPO on records in no known layout."""
    skip_bad_records: bool = by_content(False)
    """Leave out and count the text and chat records that cannot be read, instead of stopping at the first."""
    keep_undesirable: bool = by_content(False)
    """Run SFT also on the records whose label or weight is false or 0. By default they are left out, and counted."""
    add_bos: bool | None = fixed(None, automatic=True)
    """Begin each document and chat with the tokenizer's BOS token, if it puts one before a text. Default: true."""
    file_order: Literal["content", "name"] | None = fixed(None, automatic=True)
    """The order in which files of chats or episodes are joined: by a hash of their content, so that renaming them
    changes nothing, or by name. Default: content."""
    episodes: tuple[int | str, ...] = by_content(())
    """Use only these episodes of robot data, by number, range (3-7), or part of the name. Default: all."""
    exclude_episodes: tuple[int | str, ...] = by_content(())
    """Leave out these episodes of robot data, by number, range (3-7), or part of the name."""
    validation_episodes: tuple[int | str, ...] = by_content(())
    """Validate on these episodes of robot data, by number, range (3-7), or part of the name, and hold out no others."""
    only_successes: bool = by_content(False)
    """Leave out the episodes that their files mark as failed."""
    clip_spikes: bool = by_content(False)
    """Replace each spike in a robot's actions and states by the median of the frames around it."""
    trim_idle: bool | None = fixed(None, automatic=True)
    """Leave out the frames in which a robot waits at its start pose, from which a policy would learn never to start.
    Default: true."""
    cameras: tuple[str, ...] | None = by_content(None, automatic=True)
    """The cameras that a robot policy sees: all, or their keys. Default: none, or those of the policy of --init."""
    include: tuple[str, ...] = by_content(())
    """Also read these files of a folder as text, such as source code: suffixes (.py), glob patterns (Makefile,
    'src/*.c'), or all for every text file. Binary files are skipped, and counted."""
    exclude: tuple[str, ...] | None = by_content(None, automatic=True)
    """Leave out these files and folders: suffixes, glob patterns, or none. Default: vendored, which stands for
    installed and generated files such as node_modules and package.json."""

    def __post_init__(self) -> None:
        _normalize_paths(self)
        require(not (self.path and self.mix), "Give data.path or data.mix, not both.")
        for step, weights in self.phases:
            when = f"after step {step}" if step else "at the start"
            require(any(weights), f"Every weight of data.mix is 0 {when}. At least one must be above 0.")
        share = self.validation or 0
        require(0 <= share < 1, f"data.validation is a share of the data, in [0, 1), not {share}.")
        twice = self.validation_path and any(source.validation_path for source in self.mix)
        require(not twice, "Give data.validation_path, or one for each source of data.mix, not both.")
        sections: list[DataConfig | SourceConfig] = [self, *self.mix]
        for own in sections:
            named = own.prompt_column or own.answer_column or own.rejected_column
            require(
                not (named and (own.column or self.column)),
                "data.column is for plain text, and prompt and answer columns for chats. To mix both, give each source "
                "of data.mix its own.",
            )

    def with_defaults(self) -> "DataConfig":
        """Fill in the settings whose automatic choice is the same for every new run."""
        return fill(self, split_files=True, add_bos=True, file_order="content", trim_idle=True, exclude=(VENDORED,))

    def as_stored(self) -> "DataConfig":
        """A run that was stored without these settings is older than they are, and keeps what it did."""
        return fill(self, split_files=False, add_bos=False, file_order="name", trim_idle=False, exclude=NEWER_FORMATS)

    def map_paths(self, change: Callable[[str], str]) -> "DataConfig":
        """A copy in which `change` has been applied to each path of the training and the validation data."""

        def changed(settings: SourceConfig | DataConfig) -> dict[str, Any]:
            values = {"path": settings.path, "validation_path": settings.validation_path}
            return {name: tuple(map(change, as_paths(value))) for name, value in values.items() if value}

        return replace(self, mix=tuple(replace(source, **changed(source)) for source in self.mix), **changed(self))

    @property
    def sources(self) -> tuple[SourceConfig, ...]:
        """Each with the settings of this section that it lacks. The first has `validation_path`, if that is set."""
        names = ["column", "encoding", "actions", "states", "cameras", "include"]
        names += ["prompt_column", "answer_column", "rejected_column"]
        sources = [
            replace(source, **{name: getattr(source, name) or getattr(self, name) for name in names})
            for source in ((SourceConfig(self.path),) if self.path else self.mix)
        ]
        sources = [fill(source, exclude=self.exclude) for source in sources]  # An empty list excludes nothing.
        if sources and self.validation_path:
            sources[0] = replace(sources[0], validation_path=self.validation_path)
        return tuple(sources)

    @property
    def phases(self) -> tuple[tuple[int, tuple[float, ...]], ...]:
        """The phases of a mixture: the number of steps before each, and the weight of each source in it."""
        starts = sorted({0, *(change.step for source in self.mix for change in source.weight_changes)})
        return tuple((start, tuple(source.weight_after(start) for source in self.mix)) for start in starts if self.mix)

    @property
    def source_names(self) -> list[str]:
        """A short name for each source, for its metrics: that of its file or folder, with a number if it is shared."""
        names = [source.name or _short_name(source.paths) for source in self.sources]
        return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names)]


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


def _normalize_paths(settings: SourceConfig | DataConfig) -> None:
    """Several paths become a tuple, and a list of one becomes a plain string, so equal settings compare equal."""
    for name in ("path", "validation_path"):
        if isinstance(value := getattr(settings, name), list | tuple):
            paths = tuple(dict.fromkeys(as_paths(value)))
            object.__setattr__(settings, name, paths[0] if len(paths) == 1 else paths or None)
    for name in ("include", "exclude"):
        if isinstance(value := getattr(settings, name), str | list):
            object.__setattr__(settings, name, as_paths(value))


def _short_name(paths: tuple[str, ...]) -> str:
    """The name of the file or folder, up to any wildcard. Several paths take that of the folder that they share."""
    if (name := hub_name(paths[0])) and paths[0] != name.repository:
        return name.subset or name.repository.partition("/")[2]
    fixed_parts = [Path(re.split(r"[*?]", path)[0]).parts for path in paths]
    shared = os.path.commonprefix(fixed_parts)  # noqa: RUF071 (It compares whole parts here.)
    return Path(*shared).name.partition(".")[0] or "source"
