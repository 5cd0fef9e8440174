"""Reading and writing the files of any transformers model. It is a `HuggingFaceFormat`."""

from __future__ import annotations

import gc
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenloom.core.errors import require
from tokenloom.core.settings import from_dict
from tokenloom.models.config import MAX_POSITIONS, USUAL_CONTEXT, ModelConfig
from tokenloom.models.family import resolve_model
from tokenloom.models.transformers import architecture

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

log = logging.getLogger(__name__)

PREFIX = "model."
"""`TransformersNetwork` holds the model under this name."""

_LIMIT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
_CONTEXT_WITHOUT_LIMIT = 32_768  # A recurrent model, or one with ALiBi, states none.


def read_config(config: dict[str, Any]) -> ModelConfig:
    require(not config.get("quantization_config"), "it is quantized. Use the model that it was made from")
    values = architecture.own_keys(config)
    _, parsed = architecture.parse_config(values)
    text = parsed.get_text_config()
    with architecture.blaming(parsed.model_type):
        limit = position_limit(text, _CONTEXT_WITHOUT_LIMIT)
        settings = {
            "kind": "transformers",
            "architecture": json.dumps(values, sort_keys=True),
            "layers": text.num_hidden_layers,
            "width": text.hidden_size,
            "vocab_size": text.vocab_size,
            "tied": bool(getattr(parsed, "tie_word_embeddings", False)),
            "context": min(limit, USUAL_CONTEXT),
            "max_context": limit,
        }
    return resolve_model(from_dict(ModelConfig, settings))


def position_limit(text_config: Any, default: int = MAX_POSITIONS) -> int:
    """Beyond it, learned positions run out, and dynamic RoPE would depend on the batches that came before."""
    limits = (getattr(text_config, key, None) for key in _LIMIT_KEYS)
    return min(MAX_POSITIONS, next((limit for limit in limits if isinstance(limit, int) and limit > 0), default))


def stored_vocab_size(settings: ModelConfig) -> int:
    values = architecture.own_keys(json.loads(settings.architecture or "{}"))
    return int(architecture.parse_config(values)[1].get_text_config().vocab_size)


def write_config(settings: ModelConfig) -> dict[str, Any]:
    values = architecture.exported_values(settings)
    model_class, parsed = architecture.parse_config(values)
    if parsed.model_type != values["model_type"]:  # Only the language model was loaded.
        values = parsed.to_diff_dict()
    return values | {"architectures": [model_class.__name__]}


def import_tensors(
    tensors: dict[str, Tensor], settings: ModelConfig, source: str, dtype: torch.dtype
) -> dict[str, Tensor]:
    """transformers renames some stored tensors and joins others, such as experts. The rest stay memory-mapped."""
    model_class, config = architecture.configured(settings)
    # Converting here would hold a second copy of every tensor.
    stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point() and tensor.ndim != 4}
    with architecture.blaming(config.model_type, "loaded"):
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=stored.pop() if len(stored) == 1 else dtype,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    problems = [f"{name} is missing" for name in sorted(report["missing_keys"])]
    problems += [
        f"{name} has shape {tuple(had)}, not {tuple(wanted)}" for name, had, wanted in report["mismatched_keys"]
    ]
    require(not problems, "\n  ".join([f"{source} does not fit a {model_class.__name__}:", *problems[:12]]))
    if unused := sorted(report["unexpected_keys"]):
        log.warning(f"{len(unused):,} tensor(s) of {source}, such as {unused[0]}, are no part of the language model.")
    imported = {
        name: tensor.detach() for name, tensor in without_ties(model.state_dict(prefix=PREFIX, keep_vars=True)).items()
    }
    tensors.clear()
    del model
    gc.collect()  # Each tensor is now freed as soon as it is copied.
    return imported


def without_ties(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each parameter under the first of its names. `state` holds the parameters themselves."""
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    return {name: tensor for name, tensor in state.items() if first[id(tensor)] == name}


def write_weights(network: nn.Module, folder: Path) -> None:
    """transformers writes the tensors under the names and in the parts that were published."""
    model: Any = network.get_submodule(PREFIX.rstrip("."))
    model.generation_config = architecture.library().GenerationConfig()  # It refuses to save some that it has read.
    with architecture.blaming(model.config.model_type, "saved"):
        model.save_pretrained(folder)


def export_name(name: str) -> str:
    return name.removeprefix(PREFIX)
