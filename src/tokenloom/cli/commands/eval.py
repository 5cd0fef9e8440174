"""tokenloom eval MODEL [--data.path PATH]"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import tyro

from tokenloom.cli.parsing import parse, print_result


@dataclass(frozen=True)
class Data:
    """The data to score."""

    path: str | None = None
    """A file, folder or glob. Default: the run's whole validation split."""
    column: str | None = None
    """The column or field that holds the text. Default: the obvious one."""
    encoding: str | None = None
    """The encoding of the files. Default: detected."""


@dataclass(frozen=True)
class Arguments:
    """Measure a model's loss on every token of some text, or a policy's loss and error on some episodes."""

    model: tyro.conf.Positional[str]
    """A run folder, a checkpoint, or its model/ folder; or a Hugging Face name or folder."""
    data: Data = Data()
    rule: str | None = None
    """Which checkpoint of a run: latest, best, step:N, epoch:N. Default: its checkpoint.test."""
    device: str | None = None
    """Default: cuda where there is one."""
    json: bool = False
    """Print JSON."""


def run(arguments: Sequence[str]) -> None:
    given = parse(Arguments, "eval", arguments)
    from tokenloom.tasks.trained.evaluate import evaluate

    data = given.data
    result = evaluate(
        given.model,
        data.path,
        column=data.column,
        encoding=data.encoding,
        rule=given.rule,
        device=given.device,
    )
    values = asdict(result)
    print_result(
        values if given.json else {name: each for name, each in values.items() if each is not None}, given.json
    )
