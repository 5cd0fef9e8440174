"""The `Task` seam: all that differs between pretraining, SFT, DPO and imitation learning.

A task's module imports PyTorch only inside the methods that need it. A run is thus checked, and its store written,
while nothing heavy has loaded.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tokenloom.checkpoint.format import Checkpoint
from tokenloom.checkpoint.locate import Located, Origin
from tokenloom.checkpoint.trainer_state import DataIdentity
from tokenloom.config.resolved import ResolvedConfig
from tokenloom.config.train import TrainConfig
from tokenloom.core.settings import fill
from tokenloom.data.blocks import advising_repair
from tokenloom.data.examples import Datasets
from tokenloom.data.preview import JointPlot, Preview
from tokenloom.data.shared import open_shared, stores_of
from tokenloom.data.store import Split, Store, StoreWriter
from tokenloom.data.text.writer import Documents
from tokenloom.data.writing.seal import prepare_store
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tokenloom.checkpoint.tensors import Optimizer, Tensors
    from tokenloom.distributed.collectives import Collectives
    from tokenloom.models.build import OwnNetwork
    from tokenloom.tasks.objectives import Objective


@dataclass(frozen=True)
class Overrides:
    """The user's own objects, as `train` takes and describes them. Each that is None is built from the settings."""

    documents: Documents | None = None
    datasets: Datasets | None = None
    tokenizer: Tokenizer | None = None
    model: OwnNetwork | None = None
    objective: Objective | None = None
    optimizer: Callable[[nn.Module], Optimizer] | None = None

    @property
    def has_data(self) -> bool:
        return self.documents is not None or self.datasets is not None


@dataclass(frozen=True)
class Defaults:
    """How a task bends the automatic settings."""

    min_tokens: int = 800_000
    """A small data set is repeated until the budget has this many tokens, but for at most `max_epochs`."""
    max_epochs: int = 8
    fine_tunes: bool = True
    """Whether --init calls for a fine-tuning recipe: small batches, a low rate, and `fine_tuning_epochs`."""
    fine_tuning_epochs: int = 1
    lr_divisor: int = 1
    tunes: bool = False
    """Whether a new GPT takes the tuned recipe."""
    fuses: bool = False
    """Whether a GPT trains with the fused kernels on a CPU, and so in bfloat16 where that is faster."""


@dataclass(frozen=True)
class ExampleLengths:
    """What examples that vary in length call for."""

    context: int
    mean: int

    @classmethod
    def of(cls, train: NDArray[np.int64], validation: NDArray[np.int64]) -> Self:
        return cls(int(max(train.max(), validation.max(initial=0))), round(train.mean()))


@dataclass(frozen=True)
class Replica:
    """One data-parallel worker's copy of the model, and what a task needs in order to compute with it."""

    model: nn.Module
    device: torch.device
    collectives: Collectives
    resolved: ResolvedConfig
    autocast: Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Training:
    """What a task gives the loop."""

    datasets: Datasets
    objective: Objective
    state: Mapping[str, Tensors] = field(default_factory=dict)
    """Tensors that a resume needs. Each checkpoint holds each group as state/NAME.safetensors."""


@dataclass(frozen=True)
class JointError:
    """The RMS error of one action column, in stored units."""

    name: str
    error: float
    still: float
    """The error of a baseline that holds still."""


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """The mean cross-entropy of a token, in nats."""
    perplexity: float
    bits_per_byte: float | None
    """The bits for each byte of the text in UTF-8. None for a policy."""
    tokens: int
    """How many tokens were scored: every token of text, and each document's end."""
    unknown: int
    """How many of them stand for text outside the vocabulary."""
    errors: dict[str, float] | None = None
    """For a policy: the RMS error of its chunks as error/COMPONENT, and of holding still as still/COMPONENT."""
    joint_errors: list[JointError] | None = None
    """For a policy: the error of each action column."""


@dataclass(frozen=True)
class Task(ABC):
    """One run's task. Register a subclass in `core.registry.TASKS`.

    The methods stand in the order in which a run calls them. A task never changes: each stage returns a new one.
    """

    config: TrainConfig
    overrides: Overrides
    folder: Path
    """Where its own token store is, or will be."""
    tokenizer: Tokenizer | None = None
    dry: bool = False
    """Whether the store is only for a look or for an estimate, so that costly work may be done on a sample."""
    dtype: str | None = None
    """The dtype that `evaluate` loads the weights in, if that is among `load_options`."""

    sections: ClassVar[tuple[str, ...]] = ()
    """The sections of the settings that only this task reads. The other tasks refuse them."""
    data_settings: ClassVar[tuple[str, ...]] = ()
    """Likewise, the settings of the `data` section that only this task reads."""
    own_settings: ClassVar[tuple[str, ...]] = ()
    """Further settings or sections that only this task reads. The other tasks accept them with a warning."""
    asset: ClassVar[str | None] = None
    """The entry of model.json that `save_assets` writes. It marks a stored model as this task's."""
    load_options: ClassVar[tuple[str, ...]] = ()
    """The arguments of `tokenloom.load` that only this task takes."""
    defaults: ClassVar[Defaults] = Defaults()
    sequences_per_example: ClassVar[int] = 1
    """The sequences that the model reads for one example of a batch."""
    scores: ClassVar[tuple[str, ...]] = ()
    """Validation metrics that are better when higher. The best checkpoint by each is saved and kept."""
    metric_formats: ClassVar[Mapping[str, str]] = {
        "val_loss": "validation loss {:.4f}",
        "val_perplexity": "perplexity {:.5g}",
    }

    # Preparing the run, once.

    @classmethod
    def recognizes(cls, config: TrainConfig) -> bool:
        """Whether the settings, or the first files of the data, are this task's."""
        return False

    def inherit(self, origin: Origin | None, continues: bool) -> Self:
        """Take over what the weights in `origin` depend on, and refuse settings and overrides that do not fit.

        `continues` is true for a resume or a branch, and false for a new run, also one from --init.
        """
        return self

    @property
    def added_tokens(self) -> tuple[int, ...]:
        """The ids that the run adds to the vocabulary. Their embeddings train even under LoRA."""
        return ()

    @abstractmethod
    def store_writer(self, origin: Origin | None) -> StoreWriter: ...

    def write_store(self, origin: Origin | None, accept: Callable[[Store], object] | None = None) -> None:
        """Make the store ready. A shared one is only checked."""
        if self.shared:
            self.verify_store()
            self.check_shared(origin)
        else:
            prepare_store(self.folder, self.store_writer(origin), accept)

    def verify_store(self) -> None:
        without_data = type(self)(TrainConfig(), Overrides(), self.folder)  # Its writer looks for no files.
        with advising_repair():
            self.store.verify(type(without_data.store_writer(None)))

    def check_shared(self, origin: Origin | None) -> None:  # noqa: B027 (It is optional.)
        """Refuse a shared store whose ids would mean something else to the weights in `origin`."""

    @cached_property
    def shared(self) -> Store | None:
        """The store that the settings name, which is read where it lies. None if they name files."""
        return open_shared(self.config.data)

    @cached_property
    def store(self) -> Store:
        return self.shared or Store.open(self.folder)

    def with_store_choices(self) -> Self:
        """Record in the settings what was chosen in writing the store."""
        data = fill(self.config.data, validation=self.store.validation)
        return replace(self, config=replace(self.config, data=data))

    @property
    def vocab_size(self) -> int | None:
        return self.store.vocab_size

    @property
    def training_tokens(self) -> int:
        """The size of the data, from which that of the model is chosen. 0 means unknown."""
        return self.store.count("train", "tokens")

    def data_identity(self) -> DataIdentity:
        stores = tuple(str(store.folder) for store in stores_of(self.shared)) if self.shared else ()
        return DataIdentity(self.store.fingerprint, f"{self.training_tokens:,} training tokens", stores)

    def way_on(self, checkpoint: Checkpoint) -> str | None:
        """The advice to give when a run cannot resume because its data has changed, if that is not to branch."""
        return None

    def example_lengths(self) -> ExampleLengths | None:
        """None if the data is cut into examples of whatever context the model has."""
        return None

    @abstractmethod
    def datasets(self, context_length: int) -> Datasets: ...

    def preview(self, split: Split) -> Preview:
        """What `tokenloom data show` prints of a split, beside its counts."""
        return Preview()

    # Training, on every worker.

    def build_network(self, seed: int) -> nn.Module:
        from tokenloom.models.build import build_model, build_tuned_model

        return (build_tuned_model if self.config.train.recipe == "tuned" else build_model)(self.config.model, seed)

    def empty_network(self, device: torch.device) -> nn.Module:
        """A network for stored weights to be loaded into."""
        return self.build_network(0)

    def start(self, replica: Replica, datasets: Datasets, checkpoint: Checkpoint | None, dry: bool) -> Training:
        """Called once the weights are loaded. A `dry` run only times some steps, and may skip costly work."""
        from tokenloom.tasks.objectives import next_token

        return Training(datasets, next_token)

    @abstractmethod
    def describe(self, datasets: Datasets) -> Iterator[str]:
        """The lines on the data that a launch prints. What is amiss in the data is logged as a warning."""

    def check_validation(self, replica: Replica) -> None:  # noqa: B027 (It is optional.)
        """Raise before the first step if `validation_extras` is going to fail."""

    def derived_metrics(self, val_loss: float) -> dict[str, float]:
        return {}

    def validation_extras(self, replica: Replica, datasets: Datasets) -> dict[str, Any]:
        """Metrics that show how the model does in use. Every worker calls this, and rank 0's result is logged."""
        return {}

    def describe_validation(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        """The console's lines for the validation metrics of a step, if it has any."""
        if metrics.get("val_loss") is not None:
            yield "  ".join(text.format(metrics[name]) for name, text in self.metric_formats.items() if name in metrics)
        if sources := {name: loss for name, loss in metrics.items() if name.startswith("val_loss/") and loss}:
            yield "by source: " + "  ".join(f"{name.partition('/')[2]} {loss:.4f}" for name, loss in sources.items())

    def save_assets(self, folder: Path) -> dict[str, Any]:
        """Write what the model needs beside its weights and tokenizer. Returns the entries for model.json."""
        return {}

    # Using a trained model.

    @classmethod
    @abstractmethod
    def load(cls, found: Located, device: torch.device, **options: Any) -> Any:
        """The object that `tokenloom.load` returns. `options` are the rest of its arguments."""

    @abstractmethod
    def evaluate(self, found: Located, device: torch.device, split: Split) -> Evaluation:
        """Score a split of the store that `open_for_evaluation` makes ready."""

    def plot_predictions(self, run: Path) -> list[list[JointPlot]]:
        """For the report on a run, whose store is this task's: the plots of each held-out episode that it shows."""
        return []

    def open_for_evaluation(self, origin: Origin | None) -> None:
        """Write the store of the data to score. If the settings name no data, check the store that is there."""
        if self.config.data.sources:
            self.write_store(origin)
            self.store.log_notes(self.config.data.source_names)
        else:
            self.verify_store()

    @classmethod
    def summarize_assets(cls, model: Origin) -> dict[str, Any]:
        """What `tokenloom inspect` shows of the assets."""
        return {}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # Any more would overflow.
