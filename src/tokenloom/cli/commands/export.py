"""tokenloom export MODEL OUT"""

from dataclasses import dataclass
from typing import Literal

import tyro

from tokenloom.cli.shared import CheckpointFlags, print_text
from tokenloom.models.config import ExportDtype


@dataclass(frozen=True, kw_only=True)
class Arguments(CheckpointFlags):
    """Write a transformer as a Hugging Face folder or a GGUF file, and an LSTM or a policy as its model/ folder."""

    out: tyro.conf.Positional[str]
    """The folder to write the model to. It must be new or empty. For a GGUF, it is a new file."""
    format: Literal["hf", "gguf", "lerobot"] = "hf"
    """With gguf, a language model is written as a file for llama.cpp, with a Modelfile for Ollama beside it. With
    lerobot, a policy is written as a folder for lerobot-eval and lerobot-rollout."""
    adapter: bool = False
    """Write a LoRA as a peft adapter, instead of merging it into its base model."""
    base: str | None = None
    """The present location of a LoRA's base model, if it has moved since training."""
    dtype: ExportDtype = "float32"
    """The dtype of the weights. q8_0 is the 8-bit quantization of llama.cpp, and needs --format gguf."""


def run(arguments: Arguments) -> None:
    from tokenloom.inference.export.api import export

    export(
        arguments.model,
        arguments.out,
        format=arguments.format,
        rule=arguments.rule,
        adapter=arguments.adapter,
        base=arguments.base,
        dtype=arguments.dtype,
    )
    print_text(arguments.out)
