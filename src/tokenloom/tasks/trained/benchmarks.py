"""Measures of a text model beyond its loss: the tasks of lm-evaluation-harness, and a user's own questions."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenloom.config.train import QuestionsConfig
from tokenloom.core.errors import InputError, TokenloomError, import_extra, require, require_integer, suggest
from tokenloom.distributed.collectives import Collectives
from tokenloom.inference.text.model import TextModel, generator_of
from tokenloom.sources.io.readers import RECORD_READERS, format_suffix
from tokenloom.sources.io.walk import Paths, absolute_path, as_paths
from tokenloom.tasks.questions import accuracies, encode_files, read_files

_GROUP = re.compile(r"""^group:\s*["']?([\w.-]+)""", re.MULTILINE)
_UNMATCHED = "Label index was not in within range"  # These are the harness's words.

log = logging.getLogger(__name__)


def evaluate_questions(
    model: TextModel, path: Paths, *, apply_chat_template: bool = False, encoding: str | None = None
) -> dict[str, float]:
    """The accuracy on files of multiple-choice or exact-match questions, under the names that a run logs."""
    generator = generator_of(model)
    config = QuestionsConfig(as_paths(path), encoding)
    require(config.path, "Give at least one file of questions.")
    files = encode_files(generator, read_files(config), apply_chat_template)
    return accuracies(generator, files, apply_chat_template, Collectives())


def evaluate_tasks(
    model: TextModel,
    tasks: Paths,
    *,
    include_path: Paths | None = None,
    num_fewshot: int | None = None,
    limit: int | None = None,
    apply_chat_template: bool = False,
    log_samples: bool = False,
    confirm_run_unsafe_code: bool = False,
) -> dict[str, Any]:
    """Run lm-evaluation-harness, and return its results as JSON values. The options are the harness's own.

    Each of `tasks` is the name of a task or a group, a pattern such as `mmlu_*`, or a task's YAML file.
    """
    lm_eval = import_extra("lm_eval.evaluator", "eval", "Running lm-evaluation-harness")
    from lm_eval.utils import handle_non_serializable

    from tokenloom.inference.text.harness import HarnessModel

    if limit is not None:
        require_integer("limit", limit)
    if num_fewshot is not None:
        require_integer("num_fewshot", num_fewshot, 0)
    with contextlib.redirect_stdout(sys.stderr), _blaming_the_task(), _noticing_unmatched_answers():
        manager, names = _find_tasks(as_paths(tasks), as_paths(include_path))
        results = lm_eval.simple_evaluate(
            HarnessModel(generator_of(model), apply_chat_template),
            tasks=names,
            task_manager=manager,
            num_fewshot=num_fewshot,
            limit=limit,
            apply_chat_template=apply_chat_template,
            log_samples=log_samples,
            confirm_run_unsafe_code=confirm_run_unsafe_code,
        )
    return json.loads(json.dumps(results, default=handle_non_serializable))


def _find_tasks(given: Sequence[str], folders: Sequence[str]) -> tuple[Any, list[str]]:
    """The harness's index of tasks, and the names or files that it is to load."""
    from lm_eval.tasks import TaskManager

    for folder in map(absolute_path, folders):
        require(folder.is_dir(), f"There is no folder {folder}. Check --include-path.")
    wanted = [name for each in given for name in ([each] if absolute_path(each).is_file() else each.split(",")) if name]
    require(wanted, "Name at least one task.")
    files = {name: absolute_path(name) for name in wanted if Path(name).suffix.lower() in (".yaml", ".yml")}
    for name in wanted:
        is_data = format_suffix(Path(name)) in RECORD_READERS
        require(not is_data, f"{name} is data, and --tasks takes a task's name or YAML file. Try --questions.path.")
        require(name not in files or files[name].is_file(), f"There is no task file {files.get(name)}.")
    # The harness loads a group only by its name, from a folder that holds its tasks too.
    groups = {
        name: found[1] for name, file in files.items() if (found := _GROUP.search(file.read_text("utf-8", "ignore")))
    }
    included = [*map(absolute_path, folders), *(files.pop(name).parent for name in groups)]
    wanted = [groups.get(name, name) for name in wanted]
    # The index of the harness's own tasks takes seconds to build, and a task's file does not need it.
    manager = TaskManager(include_path=included, include_defaults=not set(wanted) <= files.keys())
    names: list[str] = []
    for name in wanted:
        if not (matches := [str(files[name])] if name in files else manager.match_tasks([name])):
            nearest = suggest(name, manager.all_tasks)
            hint = nearest if nearest.startswith("Did") else "`lm-eval ls tasks` lists them."
            raise InputError(f"There is no task {name!r}. {hint} Give a folder of your own as --include-path.")
        names += matches
    return manager, list(dict.fromkeys(names))


@contextlib.contextmanager
def _blaming_the_task() -> Iterator[None]:
    """A task is a user's program with data from elsewhere, and may fail in any way."""
    try:
        yield
    except (TokenloomError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"lm-evaluation-harness could not run the tasks. {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _noticing_unmatched_answers() -> Iterator[None]:
    """The harness scores a document as wrong if its answer is none of its choices, and never says how many."""
    count = 0

    def count_unmatched(record: logging.LogRecord) -> bool:
        nonlocal count
        count += record.getMessage().startswith(_UNMATCHED)
        return True

    harness_log = logging.getLogger("lm_eval.api.task")
    harness_log.addFilter(count_unmatched)
    try:
        yield
    finally:
        harness_log.removeFilter(count_unmatched)
    if count:
        log.warning(
            f"The answer of {count:,} document(s) is none of their choices, so they are scored as wrong. The harness "
            "takes a choice's text, or its index from 0. For letters, give the file as --questions.path."
        )
