"""tokenloom export MODEL OUT"""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from tokenloom.cli.parsing import parse


@dataclass(frozen=True)
class Arguments:
    """Write a GPT as a Hugging Face folder. An LSTM or a policy is written as its stand-alone model/ folder."""

    model: tyro.conf.Positional[str]
    """A run folder, a checkpoint, or its model/ folder."""
    out: tyro.conf.Positional[str]
    """A new or empty folder."""
    rule: str | None = None
    """Which checkpoint of a run: latest, best, step:N, epoch:N. Default: its checkpoint.deploy."""
    adapter: bool = False
    """Write a LoRA as an adapter for peft. Default: merge it into its base."""
    base: str | None = None
    """Where a LoRA's base is now, if it has moved."""


def run(arguments: Sequence[str]) -> None:
    given = parse(Arguments, "export", arguments)
    from tokenloom.inference.export import export

    export(given.model, given.out, rule=given.rule, adapter=given.adapter, base=given.base)
    print(given.out)
