"""tokenloom inspect MODEL"""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from tokenloom.cli.parsing import parse, print_result


@dataclass(frozen=True)
class Arguments:
    """Verify a model's files, and show what they hold."""

    model: tyro.conf.Positional[str]
    """A run folder, a checkpoint, its model/ folder, or a .safetensors file."""
    rule: str | None = None
    """Which checkpoint of a run: latest, best, step:N, epoch:N. Default: its checkpoint.deploy."""
    json: bool = False
    """Print JSON."""


def run(arguments: Sequence[str]) -> None:
    given = parse(Arguments, "inspect", arguments)
    from tokenloom.tasks.trained.summary import summarize

    print_result(summarize(given.model, given.rule), given.json)
