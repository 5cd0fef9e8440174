"""The default dimensions, named sizes and parameter count of a GPT."""

from tokenloom.core.errors import require
from tokenloom.core.settings import fill
from tokenloom.models.config import MAX_PARAMETERS, ModelConfig
from tokenloom.models.family import ModelFamily, Shape, resolve_model
from tokenloom.models.gpt import gguf as gguf_format
from tokenloom.models.gpt import hugging_face as llama_format
from tokenloom.models.gpt.shape import GPTShape


class GPTFamily(ModelFamily):
    network = "tokenloom.models.gpt.network:GPT"
    sizes = {
        "1m": (4, 128, 128),
        "5m": (6, 256, 256),
        "15m": (8, 384, 512),
        "50m": (12, 576, 1024),
        "125m": (15, 768, 1024),
        "350m": (26, 1024, 2048),
        "1b": (20, 2048, 2048),
    }
    own_settings = (
        "heads",
        "kv_heads",
        "head_width",
        "mlp_width",
        "rope_base",
        "rope_scaling",
        "qk_norm",
        "qkv_bias",
        "norm_eps",
    )
    has_position_limit = True
    hugging_face = llama_format
    gguf = gguf_format

    def resolve(self, config: ModelConfig) -> ModelConfig:
        width = Shape.of(config).width
        mlp_width = max(32, round(width * 8 / 3 / 32) * 32)
        config = _resolve_attention(config, width)
        return fill(config, mlp_width=mlp_width, rope_base=10_000.0, qk_norm=True, qkv_bias=False, norm_eps=1e-6)

    def count_parameters(self, config: ModelConfig) -> int:
        shape = GPTShape.of(config)
        attention = 2 * shape.head_width * (shape.width * (shape.heads + shape.kv_heads) + shape.qk_norm)
        biases = shape.head_width * (shape.heads + 2 * shape.kv_heads) * shape.qkv_bias
        block = attention + biases + 3 * shape.width * shape.mlp_width + 2 * shape.width
        return shape.layers * block + (shape.embedding_rows + 1) * shape.width

    def tuned(self, config: ModelConfig, lengthen: bool) -> ModelConfig | None:
        """A long context pays from the first step, given the induction circuit. That needs slow rotations in RoPE."""
        _, width, context = self.sizes[config.size or "1m"]
        width = config.width or width
        if config.size == "1m" and not config.layers:
            config = fill(config, layers=3, mlp_width=9 * width // 4)
        if not (config.heads or config.kv_heads) and width % 64 == 0:
            config = fill(config, head_width=64)
        if lengthen and not config.max_context:
            config = fill(config, context=max(512, context))
        config = fill(config, tied=False, rope_base=1e6)
        shape = GPTShape.of(resolve_model(config))
        fits = shape.layers >= 2 and shape.width >= 64 and shape.head_width >= 16
        return config if fits and shape.qk_norm and not shape.tied else None

    def can_fuse(self, config: ModelConfig) -> bool:
        return not config.dropout

    def buffer_size(self, config: ModelConfig) -> int:
        """The size of a RoPE table."""
        return config.positions * GPTShape.of(config).head_width


def _resolve_attention(config: ModelConfig, width: int) -> ModelConfig:
    require(width <= 1 << 20, f"model.width ({width:,}) is beyond the limit of {MAX_PARAMETERS:,} parameters.")
    wanted = max(1, width // (config.head_width or (32 if width <= 256 else 64)))
    heads = config.heads or next((n for n in range(wanted, 0, -1) if width % (2 * n) == 0), 1)
    require(
        config.head_width or width % heads == 0,
        f"model.width ({width}) must be a multiple of model.heads ({heads}). Change one of them.",
    )
    head_width = config.head_width or width // heads
    require(
        head_width % 2 == 0,
        f"Rotary embeddings need heads of even width, not {head_width}. "
        f"Change model.width ({width}), model.heads ({heads}) or model.head_width.",
    )
    kv_heads = config.kv_heads or (heads // 4 if heads >= 16 and heads % 4 == 0 else heads)
    require(heads % kv_heads == 0, f"model.kv_heads ({kv_heads}) must divide model.heads ({heads}).")
    return fill(config, heads=heads, kv_heads=kv_heads, head_width=head_width)
