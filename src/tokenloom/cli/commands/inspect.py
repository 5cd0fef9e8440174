"""tokenloom inspect MODEL"""

from dataclasses import dataclass

from tokenloom.cli.shared import CheckpointFlags, OutputFlags, print_result


@dataclass(frozen=True, kw_only=True)
class Arguments(OutputFlags, CheckpointFlags):
    """Verify the checksums of a model's files, and show what they hold. MODEL may also be a .safetensors file."""


def run(arguments: Arguments) -> None:
    from tokenloom.tasks.trained.summary import summarize

    print_result(summarize(arguments.model, arguments.rule), arguments.json)
