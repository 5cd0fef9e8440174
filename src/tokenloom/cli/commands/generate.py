"""tokenloom generate MODEL --prompt TEXT"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import tyro

from tokenloom.cli.parsing import parse


@dataclass(frozen=True, kw_only=True)
class Writing:
    model: tyro.conf.Positional[str]
    """A run folder, a checkpoint, or its model/ folder; or a Hugging Face name or folder."""
    max_tokens: int = 200
    """The most tokens to write."""
    temperature: float = 0.8
    """0 is greedy."""
    top_k: int | None = None
    """Choose among this many of the likeliest tokens."""
    top_p: float | None = None
    """Choose among the likeliest tokens that together have this probability."""
    stop: tuple[str, ...] = ()
    """End before the first of these strings."""
    seed: int | None = None
    """Makes the text repeatable."""
    rule: str | None = None
    """Which checkpoint of a run: latest, best, step:N, epoch:N. Default: its checkpoint.deploy."""
    device: str | None = None
    """Default: cuda where there is one."""
    int8: bool = False
    """Round the weights to 8 bits, which decodes large models more quickly on a CPU."""


@dataclass(frozen=True, kw_only=True)
class Arguments(Writing):
    """Write a continuation of the prompt to standard output, as it is generated."""

    prompt: str = ""
    """The text to continue. Default: the start of a document."""


def run(arguments: Sequence[str]) -> None:
    options = asdict(parse(Arguments, "generate", arguments))
    from tokenloom.tasks.trained.load import load_text_model

    model = load_text_model(
        options.pop("model"), rule=options.pop("rule"), device=options.pop("device"), int8=options.pop("int8")
    )
    for piece in model.stream(**options):
        print(piece, end="", flush=True)
    if sys.stdout.isatty():
        print()
