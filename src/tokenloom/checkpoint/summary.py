"""What a run, a checkpoint or a weights file holds, as plain values."""

from pathlib import Path
from typing import Any

from tokenloom.checkpoint.format import WEIGHTS, scan
from tokenloom.checkpoint.locate import locate
from tokenloom.checkpoint.pretrained import Pretrained
from tokenloom.core.errors import malformed
from tokenloom.core.fingerprints import file_fingerprint
from tokenloom.core.settings import to_dict
from tokenloom.models.config import count_parameters
from tokenloom.storage.run_folder import CHECKPOINTS


def summarize(model: str, rule: str | None = None) -> dict[str, Any]:
    """`weights_sha256` is that of the weights file, which holds nothing but the tensors."""
    with malformed(model):
        return _summarize(model, rule)


def _summarize(model: str, rule: str | None) -> dict[str, Any]:
    found = locate(model, rule)
    if found.folder is None:
        sizes = {
            "parameters": found.numbers,
            "weights_sha256": file_fingerprint(found.weights),
        }
        return {"path": str(found.weights), "step": None} | sizes
    if isinstance(found.folder, Pretrained):
        shards, settings = found.folder.shards, found.folder.settings
        digest = file_fingerprint(found.weights) if len(shards) == 1 else found.fingerprint
        sizes = {"parameters": count_parameters(settings), "weights_sha256": digest}
        return {"path": str(found.folder.path), "step": None} | sizes | {"model": to_dict(settings)}
    record = found.folder.record
    summary = {
        "path": str((found.checkpoint or found.folder).path),
        "step": record["step"],
        "parameters": record["parameters"],
        "weights_sha256": record["files"][WEIGHTS],
        "model": record["settings"],
        "tokenizer": record["tokenizer"] and record["tokenizer"]["kind"],
    }
    if lora := record.get("lora"):
        summary["lora"] = {"base": lora["base"]} | lora["settings"]
    if policy := record.get("policy"):
        robots = [robot["settings"]["name"] for robot in policy["robots"]]
        summary |= {"policy": policy["settings"], "robots": robots, "codec": policy["codec"]}
    if checkpoint := found.checkpoint:
        summary |= {"epoch": checkpoint.epoch, "metrics": checkpoint.metrics}
        if "config" in checkpoint.extra:
            summary["planned_steps"] = checkpoint.extra["config"]["train"]["steps"]
            summary |= {name: checkpoint.extra[name] for name in ("data", "environment")}
    if others := scan(Path(model).expanduser() / CHECKPOINTS)[0]:
        summary["checkpoints"] = [
            {"step": other.step} | {name: value for name, value in other.metrics.items() if "loss" in name}
            for other in others
        ]
    return summary
