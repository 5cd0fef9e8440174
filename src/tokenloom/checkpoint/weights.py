"""Filling a network from wherever its weights lie: our own file, Hugging Face shards, or a LoRA and its base."""

import torch
from torch import nn

from tokenloom.checkpoint.locate import Located, locate_base
from tokenloom.checkpoint.tensors import assign_weights, load_weights, read_tensors
from tokenloom.core.errors import require
from tokenloom.core.settings import from_dict
from tokenloom.hub.pretrained import Pretrained
from tokenloom.models.config import LoraConfig
from tokenloom.models.lora import merge_adapters


def fill_network(model: nn.Module, found: Located, base: str | None = None) -> None:
    """Adapters are merged in. `base` says where their base is now."""
    if isinstance(found.folder, Pretrained):
        tensors = {
            name.removeprefix("model."): t for shard in found.folder.shards for name, t in read_tensors(shard).items()
        }
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
        if found.folder.settings.tied and (head := tensors.pop("lm_head.weight", None)) is not None:
            same = torch.equal(head, tensors.setdefault("embed_tokens.weight", head))
            require(same, f"{found.folder.name} says that its embeddings are tied, but holds two that differ.")
        assign_weights(model, tensors, found.folder.name)
    elif found.folder and (lora := found.folder.record.get("lora")):
        fill_network(model, locate_base(lora, base))
        merge_adapters(model, from_dict(LoraConfig, lora["settings"]), read_tensors(found.weights))
    else:
        load_weights(model, found.weights)
