"""Exporting a model as a Hugging Face folder, or a LoRA as a PEFT adapter."""

import json
import logging
import re
from pathlib import Path
from typing import cast

import torch

from tokenloom.checkpoint.locate import Located, locate
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.pretrained import CONFIG, is_hub_name
from tokenloom.checkpoint.tensors import read_tensors, write_tensors
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.errors import InputError, TokenloomError, require
from tokenloom.core.printable import printable
from tokenloom.inference.export.model_folder import copy_model
from tokenloom.inference.export.published import copy_published_settings
from tokenloom.inference.export.writing import writing
from tokenloom.inference.load import Artifact, load_network
from tokenloom.models.family import HuggingFaceFormat, Shape, get_family
from tokenloom.models.layers import is_transposed
from tokenloom.models.lora import ADAPTER_SUFFIXES
from tokenloom.models.network import Network
from tokenloom.storage.hub import split_revision
from tokenloom.storage.records import write_json
from tokenloom.text.chat import ChatFormat
from tokenloom.text.files import export_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer

log = logging.getLogger(__name__)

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
{example}
```
"""
_EXAMPLE = """from transformers import pipeline

print(pipeline("text-generation", {0})("Once upon a time"))"""
# Only peft grows the base to the tokens that an adapter has added.
_GROWING_EXAMPLE = """from peft import AutoPeftModelForCausalLM
from transformers import pipeline

model = AutoPeftModelForCausalLM.from_pretrained({0})
print(pipeline("text-generation", model, tokenizer={0})("Once upon a time"))"""


def export_for_transformers(found: Located, target: Path, adapter: bool, base: str | None, dtype: str) -> None:
    with writing(target) as folder:
        if isinstance(found.folder, ModelFolder) and not fits_transformers(found.folder):
            copy_model(found.folder, folder)
            return
        folder.mkdir()
        loaded = load_network(found, _CPU, base=base, dtype=dtype)
        layout = get_family(loaded.settings.kind).hugging_face
        if layout is None:
            raise InputError(f"transformers has no {loaded.settings.kind} model. Export the run or its model/ folder.")
        if adapter and found.lora:
            _write_adapter(folder, found, loaded, base, layout)
        else:
            _write_model(folder, loaded, layout, dtype)
        if isinstance(tokenizer := loaded.tokenizer, JsonTokenizer):
            stops = sorted(n for n in {*tokenizer.stop_ids, ChatFormat(tokenizer).end_of_turn} if n is not None)
            model_type = layout.write_config(loaded.settings)["model_type"]
            export_tokenizer(folder, tokenizer, model_type, stops, loaded.settings.positions)
            if loaded.settings.architecture:
                copy_published_settings(found, base, folder)
        (folder / "README.md").write_text(_card(target.name, loaded, found, adapter), encoding="utf-8")


def fits_transformers(model: ModelFolder) -> bool:
    """transformers has no place for a user's own network, nor for a task's assets."""
    kind = model.settings.kind
    return kind is not None and get_family(kind).hugging_face is not None and not (model.assets or model.changed_class)


@torch.no_grad()
def _write_model(folder: Path, loaded: Artifact, format: HuggingFaceFormat, dtype: str) -> None:
    """The export verifies itself: it is loaded back, and must give the same logits."""
    if dtype == "float16":
        fits = all(parameter.isfinite().all() for parameter in loaded.model.parameters())
        require(fits, "Some weights are too large for float16. Export with --dtype bfloat16.")
    format.write_weights(loaded.model, folder)
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private to the user.
    config = format.write_config(loaded.settings) | {"dtype": dtype, "torch_dtype": dtype}  # transformers 5, and 4.
    ends = {"eos_token_id": loaded.tokenizer.eot_id if loaded.tokenizer else None, "bos_token_id": None}
    write_json(folder / CONFIG, ends | config)
    ids = torch.arange(min(8, loaded.settings.positions))[None] % Shape.of(loaded.settings).vocab_size
    ours = loaded.model.eval()(ids)[0]
    loaded.model.to("meta")  # The two need not fit in memory together.
    theirs = load_network(locate(folder), _CPU, dtype=dtype).model.eval()(ids)[0]
    if not torch.allclose(ours, theirs, atol=1e-5):
        raise TokenloomError("The exported model does not give the same logits, so it was not kept.")


def _write_adapter(folder: Path, found: Located, loaded: Artifact, base: str | None, format: HuggingFaceFormat) -> None:
    assert found.lora
    lora, base, revision = found.lora.config, base or found.lora.base, None
    if is_hub_name(base):
        base, revision = split_revision(base)
    elif not Path(base).expanduser().joinpath(CONFIG).is_file():
        log.warning("peft cannot load the base, %s. Export that too, and load this adapter onto the export.", base)
    layers = cast(Network, loaded.model).lora_layers(lora.targets)
    names = {name.rpartition(".")[2]: None for name in layers}
    # peft would also adapt any other layer of such a name, as in an image encoder.
    is_ambiguous = any(n.rpartition(".")[2] in names and n not in layers for n, _ in loaded.model.named_modules())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": list(map(format.export_name, layers) if is_ambiguous else names),
        "fan_in_fan_out": any(map(is_transposed, layers.values())),
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": lora.dropout,
    }
    write_json(folder / "adapter_config.json", config | ({"revision": revision} if revision else {}))
    tensors = {}
    for name, tensor in read_tensors(found.weights).items():
        require(name.endswith(ADAPTER_SUFFIXES), f"This LoRA has also trained {name}. Export it without --adapter.")
        key = f"{name.removesuffix('.lora_rows')}.weight"
        # peft takes trained embeddings whole, and grows its base to the size of the tokenizer.
        whole = loaded.model.get_parameter(key).detach() if name.endswith(".lora_rows") else tensor
        tensors[f"base_model.model.{format.export_name(key)}"] = whole
    write_tensors(folder / "adapter_model.safetensors", tensors, _METADATA)


def _card(name: str, loaded: Artifact, found: Located, adapter: bool) -> str:
    """The model card. Local paths are left out, as the folder is meant to be shared."""
    checkpoint, settings = found.checkpoint, loaded.settings
    state = trainer_state(checkpoint)
    # A Hub model is stored with its commit. Without one, OWNER/NAME may as well be a path from another folder.
    origin = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)@[0-9a-f]{40}", str(state.config.get("init")) if state else "")
    size = sum(p.numel() for p in loaded.model.parameters())
    facts = [f"{size:,} parameters, in {settings.layers} layers of width {settings.width}"]
    facts += [f"A context of {settings.positions:,} tokens"]
    if checkpoint:
        facts += [f"Trained for {checkpoint.step:,} steps"]
        facts += [f"Validation loss {loss:.3f}"] if (loss := checkpoint.metrics.get("val_loss")) else []
    quoted = re.sub("[<`]", lambda mark: f"\\x{ord(mark[0]):x}", json.dumps(name))
    return _CARD.format(
        name=re.sub(r"[^\w .,-]|\b_|_\b", lambda mark: f"&#{ord(mark[0])};", printable(name)),  # It is no markup.
        example=(_GROWING_EXAMPLE if adapter and found.lora and found.lora.tokens else _EXAMPLE).format(quoted),
        library="peft" if adapter else "transformers",
        what="LoRA adapter" if adapter else "model",
        base=f"\nbase_model: {origin[1]}" if origin else "",
        facts="\n".join(f"- {fact}" for fact in facts),
    )
