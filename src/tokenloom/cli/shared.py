"""The flags that several commands share, and the printing of their results."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tyro

from tokenloom.core.printable import printable
from tokenloom.models.config import Dtype


@dataclass(frozen=True, kw_only=True)
class CheckpointFlags:
    """The flags of a command that reads a model's files."""

    model: tyro.conf.Positional[str]
    """The model to use: a run folder, a checkpoint, a checkpoint's model/ folder, or a Hugging Face name or folder."""
    rule: str | None = None
    """Pick a run's checkpoint: latest, best, step:N or epoch:N. Without it, the run's checkpoint settings pick one."""


@dataclass(frozen=True, kw_only=True)
class DeviceFlags(CheckpointFlags):
    """The flags of a command that runs a model."""

    device: str | None = None
    """The PyTorch device to run the model on, such as cpu or cuda. Default: cuda where there is one."""


@dataclass(frozen=True, kw_only=True)
class InferenceFlags(DeviceFlags):
    """The flags of a command that generates text."""

    int8: bool = False
    """Quantize the weights to int8, which decodes large models faster on a CPU."""
    dtype: Dtype | None = None
    """The dtype of a text model's weights. Default: bfloat16 for a transformer on a GPU, and otherwise float32."""


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    """The flags of a command that prints figures."""

    json: bool = False
    """Print the whole result as one JSON object, for scripts."""


def print_result(values: Mapping[str, Any], as_json: bool) -> None:
    """Print `values` as JSON, or as a table that has a line for each item of a list and leaves out None."""
    if as_json:
        print(json.dumps(values))
        return
    values = {name.replace("_", " "): value for name, value in values.items() if value is not None}
    width = max(map(len, values)) + 2
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        print(printable(name.ljust(width) + ("\n" + " " * width).join(map(_format, items))))


def print_text(text: str, end: str = "\n") -> None:
    """Print a model's text or a path: exactly into a pipe or a file, but with no control character on a terminal."""
    print(printable(text.replace("\r", "")) if sys.stdout.isatty() else text, end=end, flush=True)


def _format(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format(each)}" for name, each in value.items())
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)
