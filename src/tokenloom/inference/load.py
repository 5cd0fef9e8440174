"""Loading weights, in whichever form they were saved, into whichever form they are wanted."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from tokenloom.checkpoint.locate import Located, locate, locate_base
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.tensors import load_weights
from tokenloom.checkpoint.weights import fill_network
from tokenloom.core.errors import InputError, require
from tokenloom.core.settings import fill, from_dict
from tokenloom.core.toml import parse_toml
from tokenloom.data.store import Store
from tokenloom.inference.text.model import TextModel
from tokenloom.models.build import build_model, build_policy, pick_device
from tokenloom.models.config import ModelConfig, resolve_model
from tokenloom.models.int8 import round_to_int8
from tokenloom.models.lstm.network import LSTM
from tokenloom.storage.run_folder import STORE
from tokenloom.text.files import open_tokenizer
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.inference.policy.policy import Policy
    from tokenloom.models.policy import PolicyNetwork
    from tokenloom.robot.processor import Processor


@dataclass(frozen=True)
class Artifact:
    """A loaded network with its tokenizer, if it has one, and its settings."""

    model: nn.Module
    tokenizer: Tokenizer | None
    settings: ModelConfig


class Logits(nn.Module):
    """The inference form of a GPT: ids (batch, time) to logits (batch, time, vocabulary)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(ids)[0]


class Stepper(nn.Module):
    """The inference form of an LSTM: (ids, hidden, cell) to (last logits, hidden, cell).

    ids are (batch,) or (batch, time), logits (batch, vocabulary), and both states
    (layers, batch, width). States that are not given start at zero.
    """

    def __init__(self, network: LSTM) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, ids: Tensor, hidden: Tensor | None = None, cell: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        require((hidden is None) == (cell is None), "Give both the hidden and the cell state, or neither.")
        logits, state = self.network(ids.reshape(len(ids), -1), None if hidden is None else (hidden, cell))
        return logits[:, -1], state.hidden, state.cell


def load(
    path: StrPath,
    *,
    rule: str | None = None,
    device: str | None = None,
    settings: ModelConfig | StrPath | None = None,
    tokenizer: Tokenizer | StrPath | None = None,
    model: nn.Module | None = None,
    base: str | None = None,
    int8: bool = False,
) -> "TextModel | Policy":
    """Load a run, a checkpoint, a `model/` folder or a weights file: a `TextModel`, or for robot data a `Policy`.

    `rule` picks among a run's checkpoints; by default its `checkpoint.deploy` does. Weights alone
    need `settings`: a run's config.toml, or a `ModelConfig` and a `tokenizer` (an object or a path).
    A network or tokenizer of your own is not stored as code, so pass it again. `path` may also be a Hugging Face
    name or folder. A LoRA is merged into its base, which `base` finds if it has moved. `int8` rounds a GPT's
    weights, for quicker decoding on a CPU.
    """
    found = locate(path, rule)
    if found.folder and "policy" in found.folder.record:
        from tokenloom.inference.policy.policy import Policy

        return Policy(*load_located_policy(found, pick_device(device)))
    artifact = load_located(found, pick_device(device), settings, tokenizer, model, base)
    if artifact.tokenizer is None:
        raise InputError(f"{path} holds no tokenizer. From Python, pass tokenizer=, or use load_artifact.")
    if int8:
        round_to_int8(artifact.model)
    return TextModel(artifact.model.eval(), artifact.tokenizer, artifact.settings.context)


def load_text_model(
    path: StrPath, *, rule: str | None = None, device: str | None = None, int8: bool = False
) -> TextModel:
    loaded = load(path, rule=rule, device=device, int8=int8)
    if not isinstance(loaded, TextModel):
        raise InputError(f"{path} is a robot policy, and writes no text. Try: tokenloom rollout")
    return loaded


def load_policy(path: StrPath, *, rule: str | None = None, device: str | None = None) -> "Policy":
    loaded = load(path, rule=rule, device=device)
    if isinstance(loaded, TextModel):
        raise InputError(f"{path} is a text model, not a robot policy. Try: tokenloom generate")
    return loaded


def load_located_policy(found: Located, device: torch.device) -> tuple["PolicyNetwork", "Processor"]:
    from tokenloom.robot.processor import Processor  # Only policies wait for the codec's compiler.

    assert found.folder
    processor = Processor.read(found.folder.path, found.folder.record["policy"])
    settings, (meanings, motion, widths) = resolve_model(found.folder.settings), processor.shape
    width = settings.embedding_width if settings.kind == "lstm" else settings.width
    encoders = (width or 0) * ((width or 0) + sum(widths) + motion * meanings.shape[1])  # Fewer than they have.
    fits = processor.vocab_size <= (settings.vocab_size or 0) and encoders <= found.numbers
    require(fits, f"{found.weights} does not fit the policy that is described beside it.")
    found.check_size(settings)
    network = build_policy(settings, 0, meanings, motion, widths)
    load_weights(network, found.weights)
    return network.to(device).eval(), processor


def load_artifact(
    path: StrPath,
    form: Literal["training", "inference"] = "inference",
    *,
    rule: str | None = None,
    device: str | None = "cpu",
    settings: ModelConfig | StrPath | None = None,
    tokenizer: Tokenizer | StrPath | None = None,
    model: nn.Module | None = None,
) -> Artifact:
    """Load as `load` does, but give the bare network, for code of your own.

    The training form is the network as it was saved, ready for an optimizer. The inference form
    has no dropout and no gradients, and takes and gives plain tensors: see `Logits` and `Stepper`.
    """
    require(form in ("training", "inference"), f"form is 'training' or 'inference', not {form!r}.")
    artifact = load_located(locate(path, rule), pick_device(device), settings, tokenizer, model)
    if form == "training":
        return artifact
    network = artifact.model.requires_grad_(False)
    return replace(artifact, model=(Stepper(network) if isinstance(network, LSTM) else Logits(network)).eval())


def load_located(
    found: Located,
    device: torch.device,
    settings: ModelConfig | StrPath | None = None,
    tokenizer: Tokenizer | StrPath | None = None,
    model: nn.Module | None = None,
    base: str | None = None,
) -> Artifact:
    require(not found.folder or "policy" not in found.folder.record, f"{found.weights} is a robot policy. Use load.")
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
    elif not isinstance(settings, ModelConfig):
        store = Path(settings).with_name(STORE)  # A run's config.toml has its tokenizer beside it.
        if tokenizer is None and (store / "store.json").is_file():
            tokenizer = Store.open(store).tokenizer()
        settings = from_dict(ModelConfig, parse_toml(Path(settings)).get("model", {}), "model.")
    under = locate_base(found.lora, base) if found.lora else None
    if model is None:
        settings = resolve_model(fill(settings, vocab_size=tokenizer and tokenizer.vocab_size))
        fits = tokenizer is None or tokenizer.vocab_size <= (settings.vocab_size or 0)
        require(fits, f"{found.weights} does not fit its tokenizer, which has more than {settings.vocab_size} ids.")
        (under or found).check_size(settings)
        model = build_model(settings)
    fill_network(model, found, under)
    return Artifact(model.to(device), tokenizer, settings)
