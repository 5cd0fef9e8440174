"""Loading a network's weights from any source: our own file, Hugging Face shards, or a LoRA and its base."""

import torch
from torch import nn

from tokenloom.checkpoint.locate import Located, locate_base
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.tensors import Tensors, assign_weights, read_tensors
from tokenloom.core.errors import require
from tokenloom.models.lora import merge_adapters


def fill_network(model: nn.Module, found: Located, base: Located | None = None, may_grow: bool = False) -> None:
    """Load the weights into the model. A LoRA is merged into its base, which is located unless it is given.

    With `may_grow`, the model's vocabulary may be larger than that of the weights.
    """
    folder = found.folder
    if lora := found.lora:
        # The recursion ends: a fingerprint covers that of the base, so no LoRA can be among its own bases.
        fill_network(model, base or locate_base(lora), may_grow=may_grow or bool(lora.tokens))
        sound = lora.config.rank and abs(lora.config.scale) < 1e30
        require(sound, f"{found.weights} does not hold the adapters of a LoRA.")
        merge_adapters(model, lora.config, lora.tokens, read_tensors(found.weights))
        return
    tensors = {name: tensor for shard in found.shards for name, tensor in read_tensors(shard).items()}
    if isinstance(folder, Pretrained):
        dtype = max(model.parameters(), key=torch.numel).dtype
        tensors = folder.format.import_tensors(tensors, folder.settings, folder.name, dtype)
    if may_grow and folder:
        tensors = _with_added_tokens(tensors, model, folder.settings.vocab_size)
    assign_weights(model, tensors, folder.name if isinstance(folder, Pretrained) else str(found.weights))


def _with_added_tokens(tensors: Tensors, model: nn.Module, vocab_size: int | None) -> Tensors:
    """Give each added token the mean of the other tokens' rows, so that the model's predictions hardly change."""
    grown = {}
    for name, wanted in model.state_dict().items():
        if name in tensors and tensors[name].shape[:1] == (vocab_size,) and wanted.shape[:1] > (vocab_size,):
            rows = tensors[name].float()
            added = rows.mean(dim=0).expand(len(wanted) - len(rows), *rows.shape[1:])
            grown[name] = torch.cat([rows, added])
    return tensors | grown
