"""tokenloom eval MODEL [--data.path PATH]"""

from dataclasses import asdict, dataclass

from tokenloom.cli.shared import DeviceFlags, OutputFlags, print_result


@dataclass(frozen=True)
class DataFlags:
    """The data to evaluate on."""

    path: str | None = None
    """The data to evaluate on: a file, folder or glob. Default: the run's whole validation split."""
    column: str | None = None
    """The column or field that holds the text. Default: detected from its name and its content."""
    encoding: str | None = None
    """The text encoding of the data files, such as cp1252. Default: detected."""


@dataclass(frozen=True, kw_only=True)
class Arguments(OutputFlags, DeviceFlags):
    """Measure a model's loss on every token of some text, or a policy's loss and error on some episodes."""

    data: DataFlags = DataFlags()


def run(arguments: Arguments) -> None:
    from tokenloom.tasks.trained.evaluate import evaluate

    data = arguments.data
    result = evaluate(
        arguments.model,
        data.path,
        column=data.column,
        encoding=data.encoding,
        rule=arguments.rule,
        device=arguments.device,
    )
    print_result(asdict(result), arguments.json)
