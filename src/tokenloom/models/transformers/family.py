"""The family of all that transformers builds. Its dimensions are those of a pretrained model, and cannot be chosen."""

from tokenloom.core.errors import require
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import ModelFamily
from tokenloom.models.transformers import architecture, hugging_face


class TransformersFamily(ModelFamily):
    network = "tokenloom.models.transformers.network:TransformersNetwork"
    sizes = {}
    has_position_limit = True
    hugging_face = hugging_face

    def resolve(self, config: ModelConfig) -> ModelConfig:
        require(config.architecture, "model.kind transformers takes its architecture from the model of --init.")
        limit = hugging_face.position_limit(architecture.configured(config)[1].get_text_config())
        require(
            config.positions <= limit,
            f"This model reads at most {limit:,} tokens. Lower model.context to that or less.",
        )
        return config

    def count_parameters(self, config: ModelConfig) -> int:
        """Without a vocabulary, the embeddings are left out."""
        vocab_size = config.vocab_size or hugging_face.stored_vocab_size(config)
        whole = ModelConfig(architecture=config.architecture, vocab_size=vocab_size)
        embeddings = 0 if config.vocab_size else (1 if config.tied else 2) * vocab_size * (config.width or 0)
        return max(1, architecture.count_parameters(whole) - embeddings)

    def describe(self, config: ModelConfig) -> str:
        return f"{architecture.exported_values(config).get('model_type')} from transformers"
