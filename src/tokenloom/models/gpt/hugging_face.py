"""Converting a GPT to and from the Llama, Qwen2 and Qwen3 models of transformers. It is a `HuggingFaceFormat`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import from_dict
from tokenloom.models.config import USUAL_CONTEXT, ModelConfig, RopeScaling
from tokenloom.models.family import Unsupported, resolve_model
from tokenloom.storage.records import parse_record

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_NAMES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "max_context": "max_position_embeddings",
}
# Any other value of these would need arithmetic that our GPT does not have.
_ONLY = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}
_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
_ORIGINAL = "original_max_position_embeddings"  # transformers prefers one at the top level to that of the scaling.


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = "default"  # An older name of rope_type.
    factor: Annotated[float, msgspec.Meta(lt=1e30)] | None = None


class _Config(msgspec.Struct):
    """The keys that are computed with here. The others are checked when they become a `ModelConfig`."""

    model_type: str
    architectures: list[str] | None = None
    layer_types: list[str] | None = None
    max_position_embeddings: int | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def read_config(config: dict[str, Any]) -> ModelConfig:
    """Absent keys take the defaults that transformers gives them. Nothing is approximated."""
    _support(config.get("model_type") in list(_ARCHITECTURES), "it is of another architecture")
    typed = parse_record(config, _Config, "its config.json")
    model_type, rope = typed.model_type, typed.rope_scaling or typed.rope_parameters or {}
    for name in typed.architectures or ():
        require(name == _ARCHITECTURES[model_type], f"the architecture {name} is not supported")
    for key, value in _ONLY.items():
        found = rope.get(key, config.get(key))
        _support(found in (None, value), f"{key} = {found!r:.60} is not supported")
    full_attention = set(typed.layer_types or ()) <= {"full_attention"}
    _support(full_attention, "layer_types other than full_attention are not supported")

    values: dict[str, Any] = {"tied": False, "norm_eps": 1e-6, "max_context": 2048 if model_type == "llama" else 32768}
    as_queries = model_type == "llama" or "num_key_value_heads" in config  # For Qwen, absent is not the same as null.
    values["kv_heads"] = config.get("num_attention_heads") if as_queries else 32
    if model_type == "qwen3":
        values["head_width"] = 128
    values |= {ours: config[theirs] for ours, theirs in _NAMES.items() if config.get(theirs) is not None}
    for ours, theirs in _NAMES.items():
        require(ours in values or ours == "head_width", f"{theirs} is missing")
    values |= {"kind": "gpt", "qk_norm": model_type == "qwen3", "qkv_bias": model_type == "qwen2"}
    values["rope_base"] = rope.get("rope_theta", config.get("rope_theta", 10_000))
    values["rope_scaling"] = _read_scaling(rope, config.get(_ORIGINAL) or rope.get(_ORIGINAL, values["max_context"]))
    values["context"] = min(values["max_context"], USUAL_CONTEXT)
    return resolve_model(from_dict(ModelConfig, values))


def _support(condition: object, problem: str) -> None:
    if not condition:
        raise Unsupported(problem)


def _read_scaling(rope: dict[str, Any], original_context: int) -> dict[str, Any] | None:
    typed = parse_record(rope, _Rope, "its config.json")
    kind = str(typed.rope_type or typed.type)
    if kind == "default":
        return None
    _support(kind in ("linear", *_TURNS), f"RoPE scaling of the type {kind!r} is not supported")
    unknown = [key for key in ("mscale", "mscale_all_dim") if rope.get(key)]
    if not rope.get("truncate", True):
        unknown.append("truncate")
    _support(not unknown, f"the RoPE setting {', '.join(unknown)} is not supported")
    if typed.factor is None:
        raise InputError("the RoPE scaling has no factor")
    scaling = {"kind": kind, "factor": typed.factor, "original_context": original_context}
    if kind in _TURNS:
        names = zip(("low_turns", "high_turns"), _TURNS[kind], strict=True)
        scaling |= {ours: rope[theirs] for ours, theirs in names if rope.get(theirs)}
    if kind == "yarn":
        scaling["attention_factor"] = rope.get("attention_factor") or 1 + 0.1 * math.log(max(1, typed.factor))
    return scaling


def write_config(settings: ModelConfig) -> dict[str, Any]:
    """A config.json, in the keys that transformers 4 and 5 both read."""
    require(not (settings.qk_norm and settings.qkv_bias), "No Hugging Face family has both qk_norm and qkv_bias.")
    model_type = "qwen3" if settings.qk_norm else "qwen2" if settings.qkv_bias else "llama"
    config = {"architectures": [_ARCHITECTURES[model_type]], "model_type": model_type, "hidden_act": "silu"}
    config |= {theirs: getattr(settings, ours) for ours, theirs in _NAMES.items()}
    more = {"max_position_embeddings": settings.positions, "rope_theta": settings.rope_base}
    return config | more | ({"rope_scaling": _write_scaling(settings.rope_scaling)} if settings.rope_scaling else {})


def _write_scaling(scaling: RopeScaling) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind in _TURNS:
        rope |= dict(zip(_TURNS[scaling.kind], (scaling.low_turns, scaling.high_turns), strict=True))
        rope[_ORIGINAL] = scaling.original_context
    return rope | ({"attention_factor": scaling.attention_factor} if scaling.kind == "yarn" else {})


def import_tensors(
    tensors: dict[str, "Tensor"], settings: ModelConfig, source: str, dtype: "torch.dtype"
) -> dict[str, "Tensor"]:
    """The tensors under our names, without the RoPE frequencies and the second copy of tied embeddings."""
    ours = {name.removeprefix("model."): t for name, t in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if settings.tied and (head := ours.pop("lm_head.weight", None)) is not None:
        same = head.equal(ours.setdefault("embed_tokens.weight", head))
        require(same, f"{source} says that its embeddings are tied, but holds two that differ.")
    tensors.clear()
    return ours


def write_weights(network: "nn.Module", folder: Path) -> None:
    from safetensors.torch import save_file

    tensors = {export_name(name): tensor for name, tensor in network.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def export_name(name: str) -> str:
    """The name that transformers gives one of our tensors."""
    return name if name.startswith("lm_head.") else f"model.{name}"
