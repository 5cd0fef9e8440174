"""The dimensions, named sizes and parameter count of an LSTM."""

from dataclasses import dataclass

from tokenloom.core.settings import fill
from tokenloom.models.config import ModelConfig
from tokenloom.models.family import ModelFamily, Shape


@dataclass(frozen=True)
class LSTMShape(Shape):
    embedding_width: int


class LSTMFamily(ModelFamily):
    network = "tokenloom.models.lstm.network:LSTM"
    sizes = {
        "1m": (2, 224, 64),
        "5m": (2, 512, 128),
        "15m": (3, 768, 128),
        "50m": (3, 1408, 256),
        "125m": (4, 1920, 256),
        "350m": (4, 3328, 256),
        "1b": (4, 5632, 256),
    }
    own_settings = ("embedding_width",)
    lr_factor = 3  # The gates bound the activations, and an LSTM learns slowly at a transformer's rate.

    def resolve(self, config: ModelConfig) -> ModelConfig:
        return fill(config, embedding_width=max(1, Shape.of(config).width // 2))

    def count_parameters(self, config: ModelConfig) -> int:
        shape = LSTMShape.of(config)
        inputs = shape.embedding_width + (shape.layers - 1) * shape.width
        cells = 4 * shape.width * (inputs + shape.layers * (shape.width + 2))
        return cells + (shape.embedding_rows + shape.width) * shape.embedding_width + shape.vocab_size

    def embedding_width(self, config: ModelConfig) -> int:
        return LSTMShape.of(config).embedding_width
