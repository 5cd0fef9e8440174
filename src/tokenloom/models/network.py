"""What tokenloom asks of a PyTorch module: the little that a user's own needs, and the `Network` of a family.

Shapes: B batch, T time, W width, V vocabulary.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, Self, TypeGuard, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from tokenloom.models.config import ModelConfig
from tokenloom.models.family import get_family
from tokenloom.models.layers import Linear, TrainableTokens, linear

DecodeStep = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""Maps new ids (B, T) and a state to logits, of the last position at least, and the next state."""
CpuTransform = Callable[[np.ndarray, Any], np.ndarray]
"""Maps new embeddings (B, T, W) and a state to the last hidden states (B, W). It changes both arguments in place."""


class Model(Protocol):
    """A `torch.nn.Module` that predicts each next token. This much is enough to train and to generate."""

    def __call__(self, ids: Tensor, state: Any = None, /) -> tuple[Tensor, Any]:
        """Map ids (B, T) to logits (B, T, V) and the state after them."""


class State(Protocol):
    """What a model remembers of each sequence in a batch, such as a KV cache or an RNN's hidden state."""

    def select(self, rows: Sequence[int]) -> Self:
        """The state of these rows alone."""

    def put(self, row: int, other: Self) -> None:
        """Replace one row by the only row of `other`."""


@runtime_checkable
class RewindableState(State, Protocol):
    """A state that can forget its last tokens, which lets a new prompt reuse a shared prefix."""

    def rewind_to(self, length: int) -> None:
        """Keep the first `length` tokens of each row."""


@runtime_checkable
class StatefulModel(Model, Protocol):
    """A model that generates without reading its past again."""

    max_positions: int | None
    """How many tokens a state can hold, or None for any number."""

    def new_state(self, rows: int, capacity: int) -> State:
        """An empty state for `rows` sequences of at most `capacity` tokens."""


@runtime_checkable
class SlottedStep(Protocol):
    """A `DecodeStep` that takes only states of its own making, whose rows stay at fixed addresses."""

    def make_room(self, state: Any, rows: int, capacity: int) -> State:
        """The rows of `state`, which may be None, and then empty ones up to `rows`, each for `capacity` tokens."""


class Network(nn.Module, ABC):
    """The module that a `ModelFamily` builds: token embeddings, a trunk, and an output head."""

    embed_tokens: nn.Embedding
    lm_head: nn.Linear | None
    """None if the weights are tied. There is then no second tensor, so no copy or load can untie them."""
    max_positions: int | None = None
    recompute = False
    fused = False
    """Whether whole sequences and their loss go through the fused CPU kernels. Only training turns it on."""
    widens_matrices = False
    """Whether frozen matrices may be bfloat16 while the activations and all other weights are float32."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def transform(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """From embeddings (B, T, W) to final hidden states (B, T, W), and the state after them."""

    @abstractmethod
    def new_state(self, rows: int, capacity: int) -> State:
        """An empty state for `rows` sequences of at most `capacity` tokens."""

    @property
    def vocab_size(self) -> int:
        return cast(int, self.config.vocab_size)

    def trunk(self, ids: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """From ids (B, T) to what `logits` takes, and the state after them."""
        return self.transform(self.embed_tokens(ids), state)

    def logits(self, hidden: Tensor) -> Tensor:
        """The head: from hidden states (..., W) to logits (..., V)."""
        head: nn.Module = self.lm_head or self.embed_tokens
        return head.logits(hidden) if isinstance(head, TrainableTokens) else linear(hidden, cast(Tensor, head.weight))

    def forward(self, ids: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        hidden, state = self.trunk(ids, state)
        return self.logits(hidden), state

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The repeated units that are compiled and recomputed. A family that supports neither has none."""
        return ()

    def set_recompute(self, recompute: bool) -> None:
        """Activation checkpointing: keep only the input of each of `blocks`, and recompute it in the backward pass."""
        self.recompute = recompute

    def initialize_tuned(self) -> None:
        """Give a new network the initial weights of the tuned recipe, if its family has one."""

    def check(self, trains: bool) -> None:
        """Called once the weights are loaded and on their device. Refuses a network that cannot be used."""

    def hidden_matrices(self) -> set[Tensor]:
        """The parameters that Muon updates."""
        return find_layer_matrices(self) - {p for table in self.token_tables().values() for p in table.parameters()}

    def lora_layers(self, names: Collection[str]) -> dict[str, nn.Module]:
        """The layers that get a LoRA adapter, by their full names."""
        return find_linear_layers(self, names)

    def token_tables(self) -> dict[str, nn.Module]:
        """The embeddings, and then the output layer if that is a module, by their full names."""
        return find_token_tables(self)

    def fast_decode_step(self) -> DecodeStep | None:
        """A faster way to decode than `forward`, if the family has one for this device and these weights."""
        return None

    def cpu_transform(self) -> CpuTransform | None:
        """A faster way than `transform` to go on from a state by a few embeddings a row, if the family has one."""
        return None

    def for_inference(self) -> nn.Module:
        """A module that takes and gives plain tensors, to trace or to export."""
        return Logits(self)


class Logits(nn.Module):
    """The inference form of a GPT, or of a user's own model: ids (B, T) to logits (B, T, V)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(ids)[0]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off for a while, in a model that is being trained."""
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()


def is_stock(model: object) -> TypeGuard[Network]:
    """Whether the trunk and the head may be called apart. A user may have changed `forward`."""
    if not isinstance(model, Network) or "forward" in vars(model):
        return False
    return type(model) is get_family(model.config.kind).network_class()


def find_layer_matrices(model: nn.Module) -> set[Tensor]:
    """The weights of any module's linear and recurrent layers."""
    return {p for layer in _matrix_layers(model) for p in layer.parameters(recurse=False) if p.ndim == 2}


def find_hidden_matrices(model: nn.Module, vocab_size: int | None) -> set[Tensor]:
    """Those of a user's own module, apart from its embeddings and from a last layer that looks like an output head."""
    last = _matrix_layers(model)[-1:]
    heads = [m for m in last if isinstance(m, nn.Linear) and vocab_size in (None, m.out_features)]
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    return find_layer_matrices(model) - {m.weight for m in embeddings} - {m.weight for m in heads}


def _matrix_layers(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, nn.Linear | nn.RNNBase | nn.MultiheadAttention)]


def find_linear_layers(model: nn.Module, names: Collection[str]) -> dict[str, nn.Module]:
    """The linear layers of any module whose own name is among `names`, by their full names."""
    modules = model.named_modules()
    return {name: m for name, m in modules if isinstance(m, Linear) and name.rpartition(".")[2] in names}


def find_token_tables(model: nn.Module) -> dict[str, nn.Module]:
    return {name: table for name in ("embed_tokens", "lm_head") if (table := getattr(model, name, None)) is not None}
