"""tokenloom eval MODEL [--data.path PATH]"""

from dataclasses import asdict, dataclass, replace

from tokenloom.cli.shared import DeviceFlags, OutputFlags, print_result
from tokenloom.core.printable import printable
from tokenloom.models.config import Dtype


@dataclass(frozen=True)
class DataFlags:
    """The data to evaluate on."""

    path: str | None = None
    """The data to evaluate on: a file, folder or glob. Default: the run's whole validation split."""
    column: str | None = None
    """The column or field that holds the text. Default: detected from its name and its content."""
    encoding: str | None = None
    """The text encoding of the data files, such as cp1252. Default: detected."""
    actions: tuple[str, ...] = ()
    """The keys or columns that hold a robot's actions, or glob patterns of them. Default: as in training."""
    states: tuple[str, ...] = ()
    """The keys or columns that hold a robot's states, or glob patterns of them. Default: as in training."""
    cameras: tuple[str, ...] = ()
    """The key of each of a policy's cameras, in its order. Default: they are matched by name."""


@dataclass(frozen=True, kw_only=True)
class Arguments(OutputFlags, DeviceFlags):
    """Measure a model's loss on every token of some text, or a policy's loss and error on some episodes."""

    data: DataFlags = DataFlags()
    corrected_images: bool = False
    """The frames of --data.path are upright and RGB already, so skip the policy's rotation, flip and channel order."""
    dtype: Dtype | None = None
    """The dtype of a text model's weights. Default: float32."""


def run(arguments: Arguments) -> None:
    from tokenloom.tasks.trained.evaluate import evaluate

    data = arguments.data
    result = evaluate(
        arguments.model,
        data.path,
        column=data.column,
        encoding=data.encoding,
        actions=data.actions,
        states=data.states,
        cameras=data.cameras,
        corrected_images=arguments.corrected_images,
        rule=arguments.rule,
        device=arguments.device,
        dtype=arguments.dtype,
    )
    if arguments.json or not (result.errors and result.joint_errors):
        print_result(asdict(result), arguments.json)
        return
    print_result(asdict(replace(result, errors=None, joint_errors=None)), as_json=False)
    joints = [(joint.name, joint.error, joint.still) for joint in result.joint_errors]
    _print_errors("RMS error of the predicted actions, in stored units", "joint", joints)
    names = [key.removeprefix("error/") for key in result.errors if key.startswith("error/")]
    parts = [(name, result.errors[f"error/{name}"], result.errors[f"still/{name}"]) for name in names]
    _print_errors("RMS error of the path that they describe, in the action space's units", "component", parts)


def _print_errors(title: str, heading: str, rows: list[tuple[str, float, float]]) -> None:
    width = max(len(heading), *(len(name) for name, _, _ in rows))
    print(f"\n{title}:\n{heading:{width}}  {'policy':>10}  {'holding still':>13}")
    for name, error, still in rows:
        print(f"{printable(name):{width}}  {error:10.4g}  {still:13.4g}")
