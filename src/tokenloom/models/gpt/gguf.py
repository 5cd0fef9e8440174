"""Converting a GPT to the architectures of llama.cpp. It is a `GgufFormat`."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokenloom.core.errors import require
from tokenloom.models.config import ModelConfig, RopeScaling
from tokenloom.models.gpt.shape import GPTShape

if TYPE_CHECKING:
    from torch import Tensor

    from tokenloom.models.network import Network

log = logging.getLogger(__name__)

_KEYS = {
    "positions": "context_length",
    "layers": "block_count",
    "width": "embedding_length",
    "mlp_width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
}
_LAYERS = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
_YARN_TURNS = (1, 32)  # llama.cpp reads no other beta_slow and beta_fast from a file.


def choose_architecture(settings: ModelConfig, pre_tokenizer: str | None) -> str:
    shape = GPTShape.of(settings)
    needs_table = _needs_frequency_table(settings.rope_scaling)
    if not shape.qk_norm:
        # llama.cpp's Llama also takes biases, and unlike its Qwen2, any head width and a table of frequencies.
        if shape.qkv_bias and shape.heads * shape.head_width != shape.width:
            log.warning("Ollama 0.24 cannot load qkv_bias with a head_width other than width / heads. llama.cpp can.")
            return "llama"
        return "qwen2" if shape.qkv_bias and not needs_table else "llama"
    require(
        not shape.qkv_bias,
        "Neither Llama nor Qwen has both qk_norm and qkv_bias, so GGUF cannot hold this model. "
        "Train with one of model.qk_norm and model.qkv_bias off.",
    )
    require(
        not needs_table,
        "With qk_norm, llama.cpp has only linear RoPE scaling, and YaRN with low_turns 1 and high_turns 32, so GGUF "
        "cannot hold this model.rope_scaling. Export with --format hf.",
    )
    if pre_tokenizer == "qwen2":
        return "qwen3"
    # Ollama 0.24 runs Qwen3 in an engine of its own, which splits text as Qwen does, whatever the file says.
    # OpenELM is the same network with a tied head, and Ollama leaves that one to llama.cpp.
    if shape.tied:
        return "openelm"
    log.warning(
        "Ollama 0.24 tokenizes for every Qwen3 model as Qwen does, so its ids will differ from this model's. "
        "llama.cpp is not affected, and neither is a model with model.tied on or model.qk_norm off."
    )
    return "qwen3"


def write_metadata(settings: ModelConfig, architecture: str) -> dict[str, int | float | str]:
    shape = GPTShape.of(settings)
    metadata = {theirs: getattr(settings, ours) for ours, theirs in _KEYS.items()}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata[key] = shape.head_width
    metadata["attention.layer_norm_rms_epsilon"] = float(shape.norm_eps)
    metadata["rope.freq_base"] = float(shape.rope_base)
    if (scaling := settings.rope_scaling) is None:
        return metadata
    attention_factor = 1.0 if shape.qk_norm else scaling.attention_factor  # `export_tensors` puts it into the norms.
    if not _needs_frequency_table(scaling):
        metadata |= {"rope.scaling.type": scaling.kind, "rope.scaling.factor": float(scaling.factor)}
        if scaling.kind == "yarn":
            metadata["rope.scaling.original_context_length"] = scaling.original_context
            attention_factor /= 1 + 0.1 * math.log(max(1, scaling.factor))  # llama.cpp multiplies by this itself.
    return metadata | {"rope.scaling.attn_factor": float(attention_factor)}


def export_tensors(network: Network, architecture: str, vocab_size: int) -> Iterator[tuple[str, Tensor]]:
    import torch

    from tokenloom.models.gpt.rope import rope_frequencies

    shape = GPTShape.of(network.config)
    scaling = network.config.rope_scaling
    state = network.state_dict()
    if _needs_frequency_table(scaling):
        plain, scaled = (rope_frequencies(shape.head_width, shape.rope_base, each) for each in (None, scaling))
        yield "rope_freqs.weight", plain / scaled
    for name, tensor in state.items():
        *parents, layer, kind = name.split(".")
        block = f"blk.{parents[1]}." if parents else ""
        theirs = _LAYERS[layer]
        if layer in ("embed_tokens", "lm_head"):
            tensor = tensor[:vocab_size]
        elif layer in ("q_norm", "k_norm") and scaling:
            # Ollama's Qwen3 ignores YaRN's attention factor, but every engine applies these weights.
            tensor = tensor.float() * scaling.attention_factor
        elif layer in ("q_proj", "k_proj") and architecture == "llama":
            tensor = _interleave(tensor, shape.head_width)
        elif layer in ("q_proj", "k_proj", "v_proj") and architecture == "openelm":
            if layer != "q_proj":
                continue  # The three projections are one matrix.
            theirs = "attn_qkv"
            tensor = torch.cat([state[name.replace("q_proj", f"{each}_proj")] for each in "qkv"])
        yield f"{block}{theirs}.{kind}", tensor


def _interleave(rows: Tensor, head_width: int) -> Tensor:
    """Our RoPE pairs row i of a head with row i + D/2. In llama.cpp's Llama, the two are neighbours."""
    return rows.unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def _needs_frequency_table(scaling: RopeScaling | None) -> bool:
    """Whether GGUF has no keys for this scaling, so that the file must hold a divisor for each frequency."""
    if scaling is None or scaling.kind == "linear":
        return False
    return scaling.kind == "llama3" or (scaling.low_turns, scaling.high_turns) != _YARN_TURNS
