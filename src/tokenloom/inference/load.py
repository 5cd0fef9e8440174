"""Building a language model from stored weights, in whichever form they were saved."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from tokenloom.checkpoint.locate import Located, locate, locate_base
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.weights import fill_network
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import fill, from_dict
from tokenloom.core.toml import parse_toml
from tokenloom.data.shared import store_of_run
from tokenloom.models.build import OwnNetwork, empty_model, own_network, pick_device, pick_dtype
from tokenloom.models.config import Dtype, ModelConfig
from tokenloom.models.family import resolve_model
from tokenloom.models.network import Logits, Network
from tokenloom.storage.run_folder import RunFolder
from tokenloom.text.files import open_tokenizer, read_tokenizer
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Artifact:
    """A loaded network with its tokenizer, if it has one, and its settings."""

    model: nn.Module
    tokenizer: Tokenizer | None
    settings: ModelConfig


@retry_if_pruned
def load_artifact(
    path: StrPath,
    form: Literal["training", "inference"] = "inference",
    *,
    rule: str | None = None,
    device: str | None = "cpu",
    settings: ModelConfig | StrPath | None = None,
    tokenizer: Tokenizer | StrPath | None = None,
    model: OwnNetwork | None = None,
    dtype: Dtype = "float32",
) -> Artifact:
    """Load as `load` does, but give the bare network, for code of your own.

    The training form is the network as it was saved, ready for an optimizer. The inference form
    has no dropout and no gradients, and takes and gives plain tensors: ids to logits for a GPT, and
    (ids, hidden, cell) to (logits, hidden, cell) for an LSTM.
    """
    require(form in ("training", "inference"), f"form is 'training' or 'inference', not {form!r}.")
    found = locate(path, rule)
    assets = ", ".join(found.folder.assets) if found.folder else ""
    require(not assets, f"{found.weights} is more than a bare network: it is part of a {assets}. Use load.")
    artifact = load_network(found, pick_device(device), settings, tokenizer, model, dtype=dtype)
    if form == "training":
        return artifact
    network = artifact.model.requires_grad_(False)
    return replace(
        artifact, model=(network.for_inference() if isinstance(network, Network) else Logits(network)).eval()
    )


def load_network(
    found: Located,
    device: torch.device,
    settings: ModelConfig | StrPath | None = None,
    tokenizer: Tokenizer | StrPath | None = None,
    model: OwnNetwork | None = None,
    base: str | None = None,
    dtype: str | None = "float32",
) -> Artifact:
    """The arguments are those of `load`."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = open_tokenizer(os.fspath(tokenizer))
    elif tokenizer is None and found.folder:
        tokenizer = found.folder.tokenizer()
    settings = settings or found.settings
    if settings is None:
        settings = found.folder.settings if found.folder else ModelConfig()
        what = "a network of your own" if found.folder else "weights alone"
        fix = "model= or settings="
        require(model is not None or settings.kind, f"{found.weights} holds {what}. From Python, pass {fix}.")
        if model is None and found.folder and (name := found.folder.changed_class):
            raise InputError(
                f"{found.weights} was trained as a {name} whose code differs from the built-in {settings.kind}'s, "
                "and code is never stored. From Python, pass model=."
            )
    elif not isinstance(settings, ModelConfig):
        run = RunFolder(Path(settings).parent)
        table = parse_toml(Path(settings))
        if tokenizer is None and (store := store_of_run(run, table)):  # A run's config.toml comes with a tokenizer.
            tokenizer = read_tokenizer(store.folder, store.tokenizer)
        settings = from_dict(ModelConfig, table.get("model", {}), "model.")
    lora_base = locate_base(found.lora, base) if found.lora else None
    if model is None:
        settings = resolve_model(fill(settings, vocab_size=tokenizer and tokenizer.vocab_size))
        fits = tokenizer is None or tokenizer.vocab_size <= (settings.vocab_size or 0)
        require(fits, f"{found.weights} does not fit its tokenizer, which has more than {settings.vocab_size} ids.")
        (lora_base or found).check_size(settings)
        model = empty_model(settings, device, pick_dtype(dtype, device, settings))
    else:
        model = own_network(model, settings.vocab_size or (tokenizer.vocab_size if tokenizer else None))
        if dtype not in (None, "float32"):  # Otherwise a user's network stays as it is.
            model.to(pick_dtype(dtype, device, settings))
    fill_network(model, found, lora_base)
    if isinstance(model, Network):
        model.check(trains=False)
    return Artifact(model.to(device), tokenizer, settings)
