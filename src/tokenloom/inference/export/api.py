"""`export`: it checks the arguments, and hands the model to the writer of the format."""

import logging
from pathlib import Path
from typing import Literal

from tokenloom.checkpoint.locate import Located, announce_choice, locate
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.rules import StrPath
from tokenloom.checkpoint.standing import standing
from tokenloom.core.errors import require
from tokenloom.core.settings import convert
from tokenloom.inference.export.gguf_file import export_gguf
from tokenloom.inference.export.hugging_face import export_for_transformers, fits_transformers
from tokenloom.inference.export.model_folder import export_for_lerobot
from tokenloom.models.config import ExportDtype

log = logging.getLogger(__name__)


@retry_if_pruned
def export(
    path: StrPath,
    out: StrPath,
    *,
    format: Literal["hf", "gguf", "lerobot"] = "hf",
    rule: str | None = None,
    adapter: bool = False,
    base: str | None = None,
    dtype: ExportDtype = "float32",
) -> None:
    """Write a transformer as a folder that transformers loads with no custom code. `out` must be new or empty.

    A LoRA is merged into its base, or with `adapter` written for `peft`. An LSTM or a policy, which
    transformers does not have, is written as its `model/` folder, which `load` opens.
    With `format="gguf"`, `out` is a new file for llama.cpp, and a Modelfile for Ollama is written beside it.
    With `format="lerobot"`, a policy is written as a folder that LeRobot loads through our plugin.
    """
    require(format in ("hf", "gguf", "lerobot"), f"format is 'hf', 'gguf' or 'lerobot', not {format!r}.")
    dtype = convert(ExportDtype, dtype, "dtype")
    target = Path(out).expanduser().resolve()  # It may be a link to an empty folder on another disk.
    if format == "gguf":
        require(not adapter, "A GGUF holds a whole model. Leave out --adapter, and the LoRA is merged into its base.")
    else:
        empty = not target.exists() or (target.is_dir() and not any(target.iterdir()))
        require(empty, f"{target} exists, and nothing is overwritten. Give a new or empty folder.")
    found = locate(path, rule)
    reached = standing(found)  # A run that is still training may finish during the export.
    announce_choice(found, "Exporting")
    if format == "gguf":
        export_gguf(path, found, target, base, dtype)
    else:
        _export_folder(path, found, target, format, adapter, base, dtype)
    if reached and not reached.finished:
        log.warning(
            f"{path} is unfinished: it is at step {reached.step:,} of {reached.planned_steps:,}. "
            "For the final weights, export the run when it has finished."
        )


def _export_folder(
    path: StrPath, found: Located, target: Path, format: str, adapter: bool, base: str | None, dtype: str
) -> None:
    require(dtype != "q8_0", "Only a GGUF holds q8_0. Add --format gguf, or choose another dtype.")
    require(not adapter or found.lora, f"{path} was not trained with LoRA, so it has no adapter.")
    is_copied = adapter or (isinstance(found.folder, ModelFolder) and not fits_transformers(found.folder))
    require(dtype == "float32" or not is_copied, f"{path} is exported as it is stored, in float32, and takes no dtype.")
    if format == "lerobot":
        require(not adapter and base is None, "A LeRobot folder holds a whole policy, so it takes no adapter or base.")
        export_for_lerobot(path, found, target)
    else:
        export_for_transformers(found, target, adapter, base, dtype)
    if target.suffix == ".gguf":
        log.warning(f"{target} is a folder, and no GGUF file. For one of those, export with --format gguf.")
