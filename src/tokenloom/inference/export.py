"""Writing a model for other tools: a Hugging Face folder, a PEFT adapter, or its stand-alone `model/` folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tokenloom.checkpoint.locate import Located, locate
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.pretrained import CONFIG, WEIGHTS, is_hub_name
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.tensors import Tensors, read_tensors
from tokenloom.core.errors import TokenloomError, malformed, require
from tokenloom.core.settings import from_dict
from tokenloom.inference.load import Artifact, load_located
from tokenloom.models.config import LoraConfig
from tokenloom.models.gpt.hugging_face import their_name, write_config
from tokenloom.storage.atomic import atomic_write
from tokenloom.text.chat import PLAIN_TEMPLATE, ChatFormat
from tokenloom.text.files import export_tokenizer
from tokenloom.text.tokenizer import JsonTokenizer

_CPU = torch.device("cpu")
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
    record = found.folder.record if found.folder else {}
    require(not adapter or "lora" in record, f"{path} was not trained with LoRA, so it has no adapter.")
    with atomic_write(target) as folder:
        if isinstance(found.folder, ModelFolder) and ("policy" in record or found.folder.settings.kind != "gpt"):
            shutil.copytree(found.folder.path, folder)
            return
        folder.mkdir()
        loaded = load_located(found, _CPU, base=base)
        if isinstance(tokenizer := loaded.tokenizer, JsonTokenizer):
            template = tokenizer.conventions.template or PLAIN_TEMPLATE
            stops = {*tokenizer.stop_ids, ChatFormat(tokenizer).end_of_turn}
            export_tokenizer(
                folder, tokenizer, template, sorted(n for n in stops if n is not None), loaded.settings.positions
            )
        if adapter:
            _write_adapter(folder, found, base or record["lora"]["base"])
        else:
            _write_model(folder, loaded)
        (folder / "README.md").write_text(_card(target.name, loaded, found, adapter), encoding="utf-8")


def _write_model(folder: Path, loaded: Artifact) -> None:
    ends = {"eos_token_id": loaded.tokenizer.eot_id if loaded.tokenizer else None, "bos_token_id": None}
    _write_json(folder / CONFIG, write_config(loaded.settings) | ends)
    _write_tensors(folder / WEIGHTS, {their_name(name): tensor for name, tensor in loaded.model.state_dict().items()})
    ids = torch.arange(min(8, loaded.settings.positions))[None] % (loaded.settings.vocab_size or 1)
    with torch.no_grad():
        ours, theirs = (model.eval()(ids)[0] for model in (loaded.model, load_located(locate(folder), _CPU).model))
    if not torch.allclose(ours, theirs, atol=1e-5):
        raise TokenloomError("The exported model does not give the same logits, so it was not kept.")


def _write_adapter(folder: Path, found: Located, base: str) -> None:
    assert found.folder
    lora = from_dict(LoraConfig, found.folder.record["lora"]["settings"])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": lora.targets,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": lora.dropout,
    }
    _write_json(folder / "adapter_config.json", config)
    tensors = {f"base_model.model.{their_name(name)}.weight": t for name, t in read_tensors(found.weights).items()}
    _write_tensors(folder / "adapter_model.safetensors", tensors)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _write_tensors(path: Path, tensors: Tensors) -> None:
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private to the user.


def _card(name: str, loaded: Artifact, found: Located, adapter: bool) -> str:
    """Local paths are left out, as the folder is meant to be shared."""
    checkpoint, settings = found.checkpoint, loaded.settings
    with malformed(found.weights):
        origin = str(checkpoint.extra.get("config", {}).get("init") or "") if checkpoint else ""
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
