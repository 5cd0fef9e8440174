"""Between a GPT's settings and the config.json of the Llama, Qwen2 and Qwen3 families."""

import math
from typing import Any

from tokenloom.core.errors import require
from tokenloom.core.settings import from_dict
from tokenloom.models.config import ModelConfig, RopeScaling, resolve_model

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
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
_USUAL_CONTEXT = 1024  # Of training and evaluation, unless the user asks for more.


def read_config(config: dict[str, Any]) -> ModelConfig:
    """Absent keys take the defaults that transformers gives them. Nothing is approximated."""
    family = config.get("model_type")
    require(
        family in ARCHITECTURES, f"the architecture {family!r} is not supported. These are: {', '.join(ARCHITECTURES)}"
    )
    for name in config.get("architectures") or ():
        require(name == ARCHITECTURES[str(family)], f"the architecture {name} is not supported")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for key, value in _ONLY.items():
        found = rope.get(key, config.get(key))
        require(found in (None, value), f"{key} = {found!r:.60} is not supported")
    require(
        set(config.get("layer_types") or ()) <= {"full_attention"},
        "layer_types other than full_attention are not supported",
    )
    defaults: dict[str, Any] = {"tied": False, "norm_eps": 1e-6, "max_context": 2048 if family == "llama" else 32768}
    as_queries = family == "llama" or "num_key_value_heads" in config  # For Qwen, absent is not the same as null.
    defaults["kv_heads"] = config.get("num_attention_heads") if as_queries else 32
    if family == "qwen3":
        defaults["head_width"] = 128
    values = defaults | {ours: config[theirs] for ours, theirs in _NAMES.items() if config.get(theirs) is not None}
    for ours, theirs in _NAMES.items():
        require(ours in values or ours == "head_width", f"{theirs} is missing")
    values |= {"kind": "gpt", "qk_norm": family == "qwen3", "qkv_bias": family == "qwen2"}
    values |= {"rope_base": rope.get("rope_theta", config.get("rope_theta", 10_000))}
    values |= {"rope_scaling": _read_scaling(rope, config.get(_ORIGINAL) or rope.get(_ORIGINAL, values["max_context"]))}
    values |= {"context": min(values["max_context"], _USUAL_CONTEXT)}
    return resolve_model(from_dict(ModelConfig, values))


def _read_scaling(rope: dict[str, Any], original_context: int) -> dict[str, Any] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    require(kind in ("linear", *_TURNS), f"RoPE scaling of the type {kind!r} is not supported")
    unknown = [key for key in ("mscale", "mscale_all_dim") if rope.get(key)]
    if not rope.get("truncate", True):
        unknown.append("truncate")
    require(not unknown, f"the RoPE setting {', '.join(unknown)} is not supported")
    scaling = {"kind": kind, "factor": rope["factor"], "original_context": original_context}
    for ours, theirs in zip(("low_turns", "high_turns"), _TURNS.get(kind, ()), strict=False):
        if rope.get(theirs):
            scaling[ours] = rope[theirs]
    if kind == "yarn":
        scaling["attention_factor"] = rope.get("attention_factor") or 1 + 0.1 * math.log(max(1, rope["factor"]))
    return scaling


def write_config(settings: ModelConfig) -> dict[str, Any]:
    """In the keys that transformers 4 and 5 both read."""
    require(not (settings.qk_norm and settings.qkv_bias), "No Hugging Face family has both qk_norm and qkv_bias.")
    family = "qwen3" if settings.qk_norm else "qwen2" if settings.qkv_bias else "llama"
    config = {"architectures": [ARCHITECTURES[family]], "model_type": family, "hidden_act": "silu"}
    config |= {theirs: getattr(settings, ours) for ours, theirs in _NAMES.items()}
    more = {"max_position_embeddings": settings.positions, "rope_theta": settings.rope_base, "torch_dtype": "float32"}
    return config | more | ({"rope_scaling": _write_scaling(settings.rope_scaling)} if settings.rope_scaling else {})


def _write_scaling(scaling: RopeScaling) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind in _TURNS:
        rope |= dict(zip(_TURNS[scaling.kind], (scaling.low_turns, scaling.high_turns), strict=True))
        rope[_ORIGINAL] = scaling.original_context
    return rope | ({"attention_factor": scaling.attention_factor} if scaling.kind == "yarn" else {})


def their_name(name: str) -> str:
    """Of one of our tensors."""
    return name if name.startswith("lm_head.") else f"model.{name}"
