"""A transformers model as a `Network`.

Shapes: B batch, T time, W width, V vocabulary.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.core.errors import InputError, require
from tokenloom.models.config import DEFAULT_TARGETS, ModelConfig
from tokenloom.models.layers import is_linear
from tokenloom.models.network import Network
from tokenloom.models.transformers import architecture
from tokenloom.models.transformers.hugging_face import without_ties
from tokenloom.models.transformers.state import CACHE_NAMES, Row, RowCaches, cache_of

_TRIAL_TOKENS = 6


class TransformersNetwork(Network):
    """Until `check` has tried the two shortcuts below, the model's own `forward` does everything."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.max_positions = config.positions
        self.model = architecture.build(architecture.configured(config)[1])
        self._has_separate_head = False
        """Whether `trunk` stops before the head, so that the logits can be computed in chunks."""
        self._has_cache = False
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_argument = next((name for name in CACHE_NAMES if name in arguments), CACHE_NAMES[0])
        # A multimodal model comes with an encoder that text never reaches. Weight decay would wear it away.
        self._is_multimodal = self.model.config.get_text_config() is not self.model.config
        if self._is_multimodal:
            self.model.requires_grad_(False)
            for part in (self.model.get_decoder(), self.model.get_output_embeddings()):
                part.requires_grad_(True)

    def state_dict(self, *args: Any, keep_vars: bool = False, **options: Any) -> Any:
        """Tied embeddings are there once."""
        state = without_ties(super().state_dict(*args, keep_vars=True, **options))
        return state if keep_vars else {name: tensor.detach() for name, tensor in state.items()}

    def transform(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        raise InputError("A model from transformers reads token ids alone. A policy needs model.kind gpt or lstm.")

    def trunk(self, ids: Tensor, state: RowCaches | None = None) -> tuple[Tensor, RowCaches | None]:
        if state is None:
            return self._read(ids, use_cache=False)[0], None
        with torch.compiler.set_stance("force_eager"):  # A compiled block would be compiled again for each length.
            hidden = [self._continue(row_ids, state, row) for row, row_ids in enumerate(ids.split(1))]
        return torch.cat(hidden), state

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own `forward` around a stand-in for its trunk, so a soft cap or a scale is never missed."""
        if not self._has_separate_head:
            return hidden
        head = copy.copy(self.model)
        vars(head)["_modules"] = dict(head.named_children()) | {head.base_model_prefix: _Computed(hidden)}
        return head(input_ids=hidden.new_zeros((1, 1), dtype=torch.int64)).logits.view(*hidden.shape[:-1], -1)

    def new_state(self, rows: int, capacity: int) -> RowCaches:
        return RowCaches([Row()] * rows)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The items of the list of layers that has the most parameters."""
        decoder = self.model.get_decoder() if self._is_multimodal else self.model
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=()))

    def set_recompute(self, recompute: bool) -> None:
        if recompute:
            with architecture.blaming(self.model.config.model_type, "trained with train.recompute"):
                self.model.activation_checkpointing_enable({"use_reentrant": False})
            self.model.disable_input_require_grads()  # Only the reentrant kind needs that.

    def hidden_matrices(self) -> set[Tensor]:
        return {layer.get_parameter("weight") for layer in self._block_layers().values()}

    def lora_layers(self, names: Collection[str]) -> dict[str, nn.Module]:
        """Architectures name their layers as they like, so the default targets stand for all of them."""
        layers = self._block_layers()
        if set(names) == set(DEFAULT_TARGETS):
            return {name: layer for name, layer in layers.items() if not self._is_read_directly(name)}
        return {name: layer for name, layer in layers.items() if name.rpartition(".")[2] in names}

    def token_tables(self) -> dict[str, nn.Module]:
        tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        names = {module: name for name, module in self.named_modules()}
        return {names[table]: table for table in tables}

    @torch.no_grad()
    def check(self, trains: bool) -> None:
        """Refuse a model that sees the future or keeps batch statistics, and find which shortcuts give its logits."""
        name, was_training = self.model.config.model_type, self.training
        device = next(self.parameters()).device
        ids = torch.arange(3, 3 + min(_TRIAL_TOKENS, self.config.positions), device=device)[None] % self.vocab_size
        changed = torch.cat([ids[:, :-2], ids[:, -2:].flip(1)], dim=1)
        self._has_separate_head = self._has_cache = False
        with architecture.blaming(name, "run"), torch.random.fork_rng([device] if device.type == "cuda" else []):
            if trains:
                before = [buffer.clone() for buffer in self.buffers()]
                self.train()(ids)
                require(
                    all(map(torch.equal, before, self.buffers())),
                    f"The architecture {name!r} keeps statistics of its batches, so its weights would depend on the "
                    "number of workers.",
                )
            expected = self.eval()(ids)[0]
            require(
                _are_close(self(changed)[0][:, :-2], expected[:, :-2]),
                f"The architecture {name!r}, as this model configures it, is not causal: it sees later tokens.",
            )
            self._has_separate_head = True
            self._has_separate_head = _gives(lambda: self(ids)[0], expected)
            self._has_cache = True
            self._has_cache = _gives(lambda: self._decode_in_steps(ids), expected)
        self.train(was_training)

    def _read(self, ids: Tensor, **options: Any) -> tuple[Tensor, Any]:
        if self._is_multimodal and self.training:
            options["token_type_ids"] = torch.zeros_like(ids)  # No token is a part of an image.
        outputs = (self.model.base_model if self._has_separate_head else self.model)(input_ids=ids, **options)
        return outputs[0] if self._has_separate_head else outputs.logits, cache_of(outputs)

    def _continue(self, ids: Tensor, state: RowCaches, row: int) -> Tensor:
        past = state.rows[row]
        whole = ids if past.ids is None else torch.cat([past.ids, ids], dim=1)
        # A recurrent layer's cache takes one token at a time, and LongRoPE changes all positions at a certain length.
        switch = getattr(self.model.config, "original_max_position_embeddings", None)
        can_go_on = ids.shape[1] == 1 and whole.shape[1] - 1 != switch
        if past.cache is not None and can_go_on:
            hidden, cache = self._read(ids, use_cache=True, **{self._cache_argument: past.cache})
        else:
            hidden, cache = self._read(whole, use_cache=self._has_cache)
        state.rows[row] = Row(whole, cache if self._has_cache else None)
        return hidden[:, -ids.shape[1] :]

    def _decode_in_steps(self, ids: Tensor) -> Tensor:
        state = self.new_state(1, ids.shape[1])
        return torch.cat([self(part, state)[0] for part in (ids[:, :-2], ids[:, -2:-1], ids[:, -1:])], dim=1)

    def _is_read_directly(self, name: str) -> bool:
        """Mamba's kernels take the weights of these two layers, and would pass their adapters by."""
        parent, _, own = name.rpartition(".")
        return own in ("out_proj", "dt_proj") and hasattr(self.get_submodule(parent), "conv1d")

    def _block_layers(self) -> dict[str, nn.Module]:
        inside = {module for block in self.blocks for module in block.modules()}
        return {name: module for name, module in self.named_modules() if module in inside and is_linear(module)}


class _Computed(nn.Module):
    """Stands in for a trunk, and for its output too, of which all but the hidden states is absent."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.last_hidden_state = hidden.reshape(1, -1, hidden.shape[-1])

    def forward(self, *args: Any, **options: Any) -> "_Computed":
        return self

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> Any:
        return self if name == "decoder" else None  # OPT calls the decoder inside its trunk.


def _gives(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        return _are_close(compute(), expected)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:  # An architecture that is laid out in another way may raise anything.
        return False


def _are_close(logits: Tensor, expected: Tensor) -> bool:
    """The tolerance is that of rounding in the logits' dtype. A model that has diverged passes, and fails later."""
    tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps) * expected.float().abs().max()
    return logits.shape == expected.shape and not ((logits.float() - expected.float()).abs() > tolerance).any()
