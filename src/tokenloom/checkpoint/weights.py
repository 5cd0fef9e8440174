"""Loading a network's weights from any source: our own file, Hugging Face shards, or a LoRA and its base."""

from torch import nn

from tokenloom.checkpoint.locate import Located, locate_base
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.checkpoint.tensors import assign_weights, load_weights, read_tensors
from tokenloom.core.errors import require
from tokenloom.models.lora import merge_adapters


def fill_network(model: nn.Module, found: Located, base: Located | None = None) -> None:
    """Load the weights into the model. A LoRA is merged into its base, which is located unless it is given."""
    if isinstance(folder := found.folder, Pretrained):
        tensors = {name: tensor for shard in folder.shards for name, tensor in read_tensors(shard).items()}
        assign_weights(model, folder.format.import_tensors(tensors, folder.settings, folder.name), folder.name)
    elif lora := found.lora:
        # The recursion ends: a fingerprint covers that of the base, so no LoRA can be among its own bases.
        fill_network(model, base or locate_base(lora))
        config, adapters = lora.config, read_tensors(found.weights)
        sound = config.rank and abs(config.scale) < 1e30 and all(each.ndim == 2 for each in adapters.values())
        require(sound, f"{found.weights} does not hold the adapters of a LoRA.")
        merge_adapters(model, config, {name: each.float() for name, each in adapters.items()})
    else:
        load_weights(model, found.weights)
