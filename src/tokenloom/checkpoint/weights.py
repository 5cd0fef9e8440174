"""Filling a network from wherever its weights lie: our own file, Hugging Face shards, or a LoRA and its base."""

import torch
from torch import nn

from tokenloom.checkpoint.locate import Located, locate_base
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.tensors import assign_weights, load_weights, read_tensors
from tokenloom.core.errors import require
from tokenloom.core.settings import from_dict
from tokenloom.models.config import LoraConfig
from tokenloom.models.lora import merge_adapters


def fill_network(model: nn.Module, found: Located, base: str | Located | None = None) -> None:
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
    elif lora := found.lora:
        # This ends: a fingerprint covers that of the base, so no LoRA can be among its own bases.
        fill_network(model, base if isinstance(base, Located) else locate_base(lora, base))
        settings, adapters = from_dict(LoraConfig, lora["settings"]), read_tensors(found.weights)
        sound = settings.rank and abs(settings.scale) < 1e30 and all(each.ndim == 2 for each in adapters.values())
        require(sound, f"{found.weights} does not hold the adapters of a LoRA.")
        merge_adapters(model, settings, {name: each.float() for name, each in adapters.items()})
    else:
        load_weights(model, found.weights)
