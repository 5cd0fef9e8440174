"""The `ModelFamily` seam: all that the rest of tokenloom needs to know about an architecture.

A family has two halves. `ModelFamily` works on settings alone and imports no PyTorch, so a run is sized and
checked before PyTorch has loaded. The `Network` that it builds holds the tensors.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from tokenloom.core.errors import InputError, require
from tokenloom.core.registry import DEFAULT_MODEL_FAMILY, MODEL_FAMILIES
from tokenloom.core.resolved import narrow
from tokenloom.core.settings import fill
from tokenloom.models.config import MAX_LAYERS, MAX_PARAMETERS, ModelConfig, Size

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from tokenloom.models.network import Network

MAX_LOGITS = {"cpu": 1 << 25, "gpu": 1 << 29}
"""The most logits that the loss computes at once."""


@dataclass(frozen=True)
class Shape:
    """The dimensions of a resolved model, none of which is None. A family adds its own in a subclass."""

    layers: int
    width: int
    vocab_size: int
    tied: bool
    dropout: float

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        """A model whose tokenizer is not known yet has a vocabulary of 0."""
        return narrow(cls, config, vocab_size=config.vocab_size or 0)

    @property
    def embedding_rows(self) -> int:
        """The rows of the token embeddings and of the output layer, if that has weights of its own."""
        return self.vocab_size if self.tied else 2 * self.vocab_size


class Unsupported(InputError):
    """A Hugging Face model is sound, but not of this family. The next family is asked."""


class HuggingFaceFormat(Protocol):
    """The conversion of a family's settings and tensors to and from the files of transformers."""

    def read_config(self, config: dict[str, Any]) -> ModelConfig:
        """The resolved settings of a config.json. It may raise `Unsupported`."""

    def write_config(self, settings: ModelConfig) -> dict[str, Any]: ...

    def import_tensors(
        self, tensors: dict[str, Tensor], settings: ModelConfig, source: str, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """Empty `tensors`, and return them as the network has them. They are going to be copied into `dtype`."""

    def write_weights(self, network: nn.Module, folder: Path) -> None: ...

    def export_name(self, name: str) -> str:
        """The name that transformers gives one of the network's tensors or layers."""


class GgufFormat(Protocol):
    """The conversion of a family's settings and tensors to one of llama.cpp's architectures."""

    def choose_architecture(self, settings: ModelConfig, pre_tokenizer: str | None) -> str:
        """llama.cpp's name for the architecture. It refuses settings that none of them computes.

        `pre_tokenizer` is the file's `tokenizer.ggml.pre`, or None for a SentencePiece vocabulary.
        """

    def write_metadata(self, settings: ModelConfig, architecture: str) -> dict[str, int | float | str]:
        """The hyperparameters, by their keys without the architecture's prefix."""

    def export_tensors(self, network: Network, architecture: str, vocab_size: int) -> Iterator[tuple[str, Tensor]]:
        """The tensors under llama.cpp's names, one at a time, with only the first `vocab_size` tokens."""


class ModelFamily(ABC):
    """An architecture. Register a subclass in `core.registry.MODEL_FAMILIES`."""

    network: ClassVar[str]
    """The family's `Network`, as "module:class". It is given by name so that the family imports no PyTorch."""
    sizes: ClassVar[Mapping[Size, tuple[int, int, int]]]
    """The layers, the width and the context length of each named size. A family that is only ever loaded has none."""
    own_settings: ClassVar[tuple[str, ...]] = ()
    """The settings of `ModelConfig` that this family reads, and not every other."""
    lr_factor: ClassVar[float] = 1
    """A factor on the default learning rate for pretraining."""
    has_position_limit: ClassVar[bool] = False
    """Whether the network can read at most `ModelConfig.positions` tokens, as one with a KV cache can."""
    hugging_face: HuggingFaceFormat | None = None
    """None if transformers has no such architecture."""
    gguf: GgufFormat | None = None
    """None if the family cannot be written for llama.cpp."""

    def network_class(self) -> type[Network]:
        """The module to build from a resolved `ModelConfig`, on the default device and in the default dtype."""
        return pkgutil.resolve_name(self.network)

    @abstractmethod
    def count_parameters(self, config: ModelConfig) -> int:
        """The parameters of a resolved model, counted without building it."""

    def resolve(self, config: ModelConfig) -> ModelConfig:
        """Fill in and check the family's own dimensions. Those of `Shape` are set already."""
        return config

    def tuned(self, config: ModelConfig, lengthen: bool) -> ModelConfig | None:
        """The settings with the shape of the tuned recipe, or None if `Network.initialize_tuned` cannot take them.

        With `lengthen`, a context that is left out may be longer than that of the size.
        """
        return None

    def can_fuse(self, config: ModelConfig) -> bool:
        """Whether the network has fused CPU kernels for these settings, which `Network.fused` turns on."""
        return False

    def describe(self, config: ModelConfig) -> str:
        return str(config.kind)

    def embedding_width(self, config: ModelConfig) -> int:
        return Shape.of(config).width

    def mlp_width(self, config: ModelConfig) -> int:
        """If the settings do not give it, that of a block with as many parameters. A token meets only a few experts."""
        shape = Shape.of(config)
        block = self.count_parameters(replace(config, vocab_size=None)) // shape.layers
        return config.mlp_width or min(8 * shape.width, max(shape.width, block // shape.width // 3 - shape.width))

    def layer_activations(self, config: ModelConfig) -> int:
        """Roughly how many numbers one layer keeps of each token for the backward pass."""
        width, mlp_width = Shape.of(config).width, self.mlp_width(config)
        # A block whose dimensions are not known is taken to have no fused norms or activation functions.
        return 9 * width + 4 * mlp_width if config.mlp_width else 12 * width + 5 * mlp_width

    def buffer_size(self, config: ModelConfig) -> int:
        """The elements of the largest tensor that is computed when the model is built, and not stored."""
        return 0


def get_family(kind: str | None) -> ModelFamily:
    return pkgutil.resolve_name(MODEL_FAMILIES[kind or DEFAULT_MODEL_FAMILY])()


def resolve_model(config: ModelConfig) -> ModelConfig:
    """Fill in every dimension, and refuse a model that cannot be built."""
    family, size = get_family(config.kind), config.size or "1m"
    layers, width, context = family.sizes.get(size, (None, None, None))
    config = fill(config, kind=DEFAULT_MODEL_FAMILY, size=size, tied=True, dropout=0.0)
    config = family.resolve(fill(config, layers=layers, width=width, context=context))
    count = family.count_parameters(config)
    require(
        count <= MAX_PARAMETERS,
        f"This model would have {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
        "Lower model.width or model.layers.",
    )
    require(Shape.of(config).layers <= MAX_LAYERS, f"model.layers may be at most {MAX_LAYERS:,}.")
    return config


def count_parameters(config: ModelConfig) -> int:
    return get_family(config.kind).count_parameters(config)


def is_transformer(config: ModelConfig) -> bool:
    """Whether the model has attention, and blocks that can be recomputed. A user's own network is not known to."""
    return bool(config.kind) and get_family(config.kind).has_position_limit


def describe_architecture(config: ModelConfig) -> str:
    if not config.kind:
        return "your own"
    return f"{get_family(config.kind).describe(config)}, {config.layers} layers of width {config.width}"
