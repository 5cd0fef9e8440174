"""Writing a model for other tools: a Hugging Face folder, a PEFT adapter, or its stand-alone `model/` folder."""

import json
import shutil
from pathlib import Path

import torch

from tokenloom.checkpoint.locate import Located, locate
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.pretrained import CONFIG, WEIGHTS, is_hub_name
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.tensors import read_tensors, write_tensors
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.errors import InputError, TokenloomError, require
from tokenloom.inference.load import Artifact, load_network
from tokenloom.models.config import LoraConfig
from tokenloom.models.family import HuggingFaceFormat, Shape, get_family
from tokenloom.storage.atomic import atomic_write
from tokenloom.storage.records import write_json
from tokenloom.text.chat import ChatFormat
from tokenloom.text.files import export_tokenizer
from tokenloom.text.template import PLAIN_TEMPLATE
from tokenloom.text.tokenizer import JsonTokenizer

_CPU = torch.device("cpu")
_METADATA = {"format": "pt"}
_CARD = """---
library_name: {library}
pipeline_tag: text-generation
tags: [tokenloom]{base}
---

# {name}

A {what} exported by tokenloom.

{facts}

```python
from transformers import pipeline

print(pipeline("text-generation", {quoted})("Once upon a time"))
```
"""


def export(
    path: StrPath, out: StrPath, *, rule: str | None = None, adapter: bool = False, base: str | None = None
) -> None:
    """Write a GPT as a folder that transformers loads with no custom code. `out` must be new or empty.

    A LoRA is merged into its base, or with `adapter` written for `peft`. An LSTM or a policy, which
    transformers does not have, is written as its `model/` folder, which `load` opens.
    """
    target = Path(out).expanduser().absolute()
    empty = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(empty, f"{target} exists, and nothing is overwritten. Give a new or empty folder.")
    found = locate(path, rule)
    require(not adapter or found.lora, f"{path} was not trained with LoRA, so it has no adapter.")
    with atomic_write(target) as folder:
        if isinstance(found.folder, ModelFolder) and not _fits_transformers(found.folder):
            shutil.copytree(found.folder.path, folder)
            return
        folder.mkdir()
        loaded = load_network(found, _CPU, base=base)
        format = get_family(loaded.settings.kind).hugging_face
        if format is None:
            raise InputError(f"transformers has no {loaded.settings.kind} model. Export the run or its model/ folder.")
        if isinstance(tokenizer := loaded.tokenizer, JsonTokenizer):
            template = tokenizer.conventions.template or PLAIN_TEMPLATE
            stops = {*tokenizer.stop_ids, ChatFormat(tokenizer).end_of_turn}
            export_tokenizer(
                folder, tokenizer, template, sorted(n for n in stops if n is not None), loaded.settings.positions
            )
        if adapter and found.lora:
            _write_adapter(folder, found.weights, found.lora.config, base or found.lora.base, format)
        else:
            _write_model(folder, loaded, format)
        (folder / "README.md").write_text(_card(target.name, loaded, found, adapter), encoding="utf-8")


def _fits_transformers(model: ModelFolder) -> bool:
    """transformers has no place for a user's own network, nor for a task's assets."""
    kind = model.settings.kind
    return kind is not None and get_family(kind).hugging_face is not None and not model.assets


def _write_model(folder: Path, loaded: Artifact, format: HuggingFaceFormat) -> None:
    """The export verifies itself: it is loaded back, and must give the same logits."""
    ends = {"eos_token_id": loaded.tokenizer.eot_id if loaded.tokenizer else None, "bos_token_id": None}
    write_json(folder / CONFIG, format.write_config(loaded.settings) | ends)
    tensors = {format.export_name(name): tensor for name, tensor in loaded.model.state_dict().items()}
    write_tensors(folder / WEIGHTS, tensors, _METADATA)
    ids = torch.arange(min(8, loaded.settings.positions))[None] % Shape.of(loaded.settings).vocab_size
    with torch.no_grad():
        ours, theirs = (model.eval()(ids)[0] for model in (loaded.model, load_network(locate(folder), _CPU).model))
    if not torch.allclose(ours, theirs, atol=1e-5):
        raise TokenloomError("The exported model does not give the same logits, so it was not kept.")


def _write_adapter(folder: Path, weights: Path, lora: LoraConfig, base: str, format: HuggingFaceFormat) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": lora.targets,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": lora.dropout,
    }
    write_json(folder / "adapter_config.json", config)
    tensors = {f"base_model.model.{format.export_name(name)}.weight": t for name, t in read_tensors(weights).items()}
    write_tensors(folder / "adapter_model.safetensors", tensors, _METADATA)


def _card(name: str, loaded: Artifact, found: Located, adapter: bool) -> str:
    """The model card. Local paths are left out, as the folder is meant to be shared."""
    checkpoint, settings = found.checkpoint, loaded.settings
    state = trainer_state(checkpoint)
    origin = str(state.config.get("init", "")) if state else ""
    size = sum(p.numel() for p in loaded.model.parameters())
    facts = [f"{size:,} parameters, in {settings.layers} layers of width {settings.width}"]
    facts += [f"A context of {settings.positions:,} tokens"]
    if checkpoint:
        facts += [f"Trained for {checkpoint.step:,} steps"]
        facts += [f"Validation loss {loss:.3f}"] if (loss := checkpoint.metrics.get("val_loss")) else []
    return _CARD.format(
        name=name,
        quoted=json.dumps(name),
        library="peft" if adapter else "transformers",
        what="LoRA adapter" if adapter else "model",
        base=f"\nbase_model: {origin}" if is_hub_name(origin) else "",
        facts="\n".join(f"- {fact}" for fact in facts),
    )
