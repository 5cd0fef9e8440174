"""What a run, a checkpoint or a weights file holds, as JSON values. It needs no PyTorch."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import WEIGHTS, scan
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.model_folder import ModelFolder
from tokenloom.checkpoint.recovery import warn_of_gaps
from tokenloom.checkpoint.retry import retry_if_pruned
from tokenloom.checkpoint.standing import standing
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.fingerprints import file_fingerprint
from tokenloom.core.settings import to_dict
from tokenloom.models.family import count_parameters
from tokenloom.storage.run_folder import CHECKPOINTS
from tokenloom.tasks.select import get_task, kind_of_model


@retry_if_pruned
def summarize(model: str, rule: str | None = None) -> dict[str, Any]:
    """`weights_sha256` is the hash of the weights file, which holds nothing but the tensors."""
    found = locate(model, rule)
    folder = found.folder
    if not isinstance(folder, ModelFolder):
        return {
            "path": str(folder.path if folder else found.weights),
            "step": None,
            "parameters": count_parameters(folder.settings) if folder else found.stored_parameters,
            "weights_sha256": file_fingerprint(found.weights) if len(found.shards) == 1 else found.fingerprint,
        } | ({"model": to_dict(folder.settings)} if folder else {})
    record = folder.record
    summary: dict[str, Any] = {
        "path": str((found.checkpoint or folder).path),
        "step": record.step,
        "parameters": record.parameters,
        "weights_sha256": record.files[WEIGHTS],
        "model": record.settings,
        "tokenizer": record.tokenizer and record.tokenizer.kind,
    }
    if record.lora:
        summary["lora"] = {"base": record.lora.base} | record.lora.settings
    summary |= get_task(kind_of_model(folder)).summarize_assets(folder)
    if checkpoint := found.checkpoint:
        summary |= {"epoch": checkpoint.epoch, "metrics": checkpoint.metrics}
        if (state := trainer_state(checkpoint)) and (reached := standing(found)):
            summary |= {"planned_steps": reached.planned_steps, "finished": reached.finished}
            summary |= {"data": asdict(state.data), "environment": state.environment}
    if others := scan(Path(model).expanduser() / CHECKPOINTS)[0]:
        summary["checkpoints"] = [
            {"step": other.step} | {name: value for name, value in other.metrics.items() if "loss" in name}
            for other in others
        ]
        if found.run:
            warn_of_gaps(found.run, others[-1])
    return summary
