"""tokenloom inspect MODEL"""

import json
from dataclasses import dataclass

from tokenloom.cli.shared import CheckpointFlags, OutputFlags, print_result


@dataclass(frozen=True, kw_only=True)
class Arguments(OutputFlags, CheckpointFlags):
    """Verify the checksums of a model's files, and show what they hold. MODEL may also be a .safetensors file."""


def run(arguments: Arguments) -> None:
    from tokenloom.tasks.trained.summary import summarize

    summary = summarize(arguments.model, arguments.rule)
    if not arguments.json and (architecture := summary.get("model", {}).get("architecture")):
        summary["model"]["architecture"] = json.loads(architecture).get("model_type")  # The whole is a page of JSON.
    print_result(summary, arguments.json)
