"""A pretrained image encoder of transformers as a backbone: a convolutional network, or a vision transformer."""

import inspect
import json
import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.core.errors import InputError, require
from tokenloom.models.transformers.architecture import library, quietly
from tokenloom.models.vision import Backbone
from tokenloom.storage.hub import fetch_file, split_revision


class PretrainedBackbone(Backbone):
    """It is built from the text of a config.json, with random weights. No code is ever fetched."""

    def __init__(self, architecture: str) -> None:
        super().__init__()
        transformers = library("A pretrained image encoder")
        try:
            config = transformers.AutoConfig.for_model(**json.loads(architecture))
            self.model = transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
            self._patch = 0 if hasattr(config, "hidden_sizes") else config.patch_size
            can_interpolate = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
            self._options = {"interpolate_pos_encoding": True} if can_interpolate else {}
            with torch.no_grad():
                _, self.channels, _, _ = self.eval()(torch.zeros(1, 3, 64, 96)).shape
        except Exception as error:  # Each architecture fails in a way of its own.
            raise InputError(f"This vision.encoder gives no feature map of a frame: {error!s:.300}") from error
        for name, parameter in self.model.named_parameters():
            if "position_embedding" in name:  # The gradient of their interpolation is not deterministic on a GPU.
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """It stays in eval mode. Batch normalization then uses the statistics of pretraining, and never a batch's."""
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        if not self._patch:
            return self.model(pixel_values=x).last_hidden_state
        rows, columns = (math.ceil(side / self._patch) for side in x.shape[2:])
        x = F.pad(x, (0, columns * self._patch - x.shape[3], 0, rows * self._patch - x.shape[2]))  # To whole patches.
        tokens = self.model(pixel_values=x, **self._options).last_hidden_state
        # A class token and registers come before the patches.
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def load_pretrained(backbone: nn.Module, name: str) -> None:
    """Give a `PretrainedBackbone` the weights of the Hugging Face model or folder that it was built after."""
    assert isinstance(backbone, PretrainedBackbone)
    folder = fetch_file(name, "model.safetensors").parent
    with quietly():  # It would report the classifier or the text tower, which are left out on purpose.
        loaded, report = type(backbone.model).from_pretrained(
            folder, config=backbone.model.config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    missing = {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}
    lacking = ", ".join(sorted(key for key in missing if "pooler" not in key)[:3])
    require(not lacking, f"{split_revision(name)[0]} lacks weights of its encoder, such as {lacking}.")
    # What is missing keeps its seeded values. transformers has drawn others, which would differ between workers.
    backbone.model.load_state_dict({k: v for k, v in loaded.state_dict().items() if k not in missing}, strict=False)
