"""tokenloom eval MODEL [--data.path PATH | --tasks TASK... | --questions.path FILE...]"""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from tokenloom.cli.shared import DeviceFlags, OutputFlags, print_result
from tokenloom.config.train import QuestionsConfig
from tokenloom.core.errors import require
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
class HarnessFlags:
    """Each is the option of that name of lm-evaluation-harness."""

    include_path: tuple[str, ...] = ()
    """Folders that hold the YAML files of further tasks for --tasks."""
    num_fewshot: int | None = None
    """The solved examples in each prompt of --tasks. Default: the task's own number."""
    limit: int | None = None
    """Score only this many documents of each task."""
    log_samples: bool = False
    """Add each document's prompts, log-likelihoods and answers to the --json of --tasks."""
    confirm_run_unsafe_code: bool = False
    """Allow tasks that run the code which the model writes, such as humaneval."""


@dataclass(frozen=True, kw_only=True)
class Arguments(HarnessFlags, OutputFlags, DeviceFlags):
    """Measure a text model's loss, or its scores on benchmarks or on your questions; or a policy's loss and error."""

    data: DataFlags = DataFlags()
    tasks: tuple[str, ...] = ()
    """Run these tasks of lm-evaluation-harness, such as hellaswag. Each is a name, a pattern or a YAML file."""
    questions: QuestionsConfig = QuestionsConfig()
    apply_chat_template: bool = False
    """Put the prompts of --tasks or --questions.path into the model's chat template."""
    corrected_images: bool = False
    """The frames of --data.path are upright and RGB already, so skip the policy's rotation, flip and channel order."""
    dtype: Dtype | None = None
    """The dtype of a text model's weights. Default: float32."""


def run(arguments: Arguments) -> None:
    has_data = arguments.data != DataFlags() or arguments.corrected_images
    measures = bool(arguments.tasks) + bool(arguments.questions.path)
    require(measures + has_data <= 1, "Give only one of --data.path, --tasks and --questions.path.")
    require(measures or not arguments.apply_chat_template, "--apply-chat-template is for --tasks or --questions.path.")
    require(arguments.json or not arguments.log_samples, "--log-samples adds to the output of --json. Give that too.")
    options = {field.name: getattr(arguments, field.name) for field in fields(HarnessFlags)}
    for name, value in options.items():
        require(arguments.tasks or value == getattr(HarnessFlags, name), f"--{name.replace('_', '-')} is for --tasks.")
    if measures:
        _run_benchmarks(arguments, options)
    else:
        _measure_loss(arguments)


def _run_benchmarks(arguments: Arguments, harness_options: dict[str, Any]) -> None:
    from tokenloom.checkpoint.locate import announce_choice, locate
    from tokenloom.tasks.trained.benchmarks import evaluate_questions, evaluate_tasks
    from tokenloom.tasks.trained.load import load_text_model

    found = locate(arguments.model, arguments.rule, "test")
    announce_choice(found, "Scoring")
    model = load_text_model(
        arguments.model, rule=found.rule, device=arguments.device, dtype=arguments.dtype or "float32"
    )
    chat, questions = arguments.apply_chat_template, arguments.questions
    if questions.path:
        accuracies = evaluate_questions(model, questions.path, apply_chat_template=chat, encoding=questions.encoding)
        print_result(accuracies, arguments.json)
        return
    results = evaluate_tasks(model, arguments.tasks, apply_chat_template=chat, **harness_options)
    results["config"] |= {"model": arguments.model, "step": found.checkpoint.step if found.checkpoint else None}
    if arguments.json:
        print_result(results, as_json=True)
    else:
        _print_scores(results["results"])


def _print_scores(by_task: dict[str, dict[str, Any]]) -> None:
    """The harness names a value METRIC,FILTER, and its standard error METRIC_stderr,FILTER."""
    width = max(map(len, by_task))
    for task, values in by_task.items():
        for key, value in values.items():
            metric, _, filter_name = key.partition(",")
            if filter_name and not metric.endswith("_stderr") and isinstance(value, int | float):
                error = values.get(f"{metric}_stderr,{filter_name}")
                spread = f" ± {error:.4f}" if isinstance(error, float) else ""
                print(printable(f"{task:{width}}  {key.removesuffix(',none'):16}  {value:.4f}{spread}"))


def _measure_loss(arguments: Arguments) -> None:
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
