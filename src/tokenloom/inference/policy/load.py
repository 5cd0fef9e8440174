"""Building a policy from a stored model folder."""

import torch

from tokenloom.checkpoint.locate import Located
from tokenloom.checkpoint.tensors import load_weights
from tokenloom.core.errors import require
from tokenloom.models.build import build_policy
from tokenloom.models.family import Shape, get_family, resolve_model
from tokenloom.models.policy import PolicyNetwork
from tokenloom.robot.processor import Processor


def load_policy_parts(found: Located, device: torch.device) -> tuple[PolicyNetwork, Processor]:
    """The network and the processor. A description too large for the weights is refused before anything is built."""
    assert found.folder
    processor = Processor.read(found.folder.path, found.folder.assets["policy"])
    settings, (features, motion, widths) = resolve_model(found.folder.settings), processor.shape
    width = get_family(settings.kind).embedding_width(settings)
    encoders = width * (width + sum(widths) + motion * features.shape[1])  # This is a lower bound on their parameters.
    fits = processor.vocab_size <= Shape.of(settings).vocab_size and encoders <= found.stored_parameters
    require(fits, f"{found.weights} does not fit the policy that is described beside it.")
    found.check_size(settings)
    network = build_policy(settings, 0, features, motion, widths)
    load_weights(network, found.weights)
    return network.to(device).eval(), processor
