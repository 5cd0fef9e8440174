"""The files of `questions.path`, as a run scores them at each validation and `tokenloom eval` does once."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom.checkpoint.rules import QUESTION_ACCURACY
from tokenloom.config.train import QuestionsConfig, TrainConfig
from tokenloom.core.errors import InputError, require
from tokenloom.sources.io.compression import uncompressed_name
from tokenloom.sources.io.notes import Notes, log_notes
from tokenloom.sources.io.streams import ENCODING_FLAG
from tokenloom.sources.io.walk import absolute_path
from tokenloom.sources.text.questions import Question, read_questions

if TYPE_CHECKING:
    from tokenloom.distributed.collectives import Collectives
    from tokenloom.inference.text.generator import TextGenerator
    from tokenloom.inference.text.questions import EncodedQuestion

log = logging.getLogger(__name__)


def read_files(config: QuestionsConfig, quiet: bool = False) -> dict[str, list[Question]]:
    """The questions of each file, by the name that its metric has."""
    files: dict[str, list[Question]] = {}
    for path in map(absolute_path, config.path):
        name = re.sub(r"[^\w.-]", "_", Path(uncompressed_name(path)).stem)
        notes = Notes(skip_bad_records=None)
        require(name not in files, f"Two files of --questions.path are named {name}. Rename one.")
        context = copy_context()
        context.run(ENCODING_FLAG.set, "--questions.encoding")
        files[name] = context.run(read_questions, path, config.encoding, notes)
        if not quiet:
            log_notes([notes.summary(), []], [path.name])
    return files


def check_questions(config: TrainConfig) -> None:
    """Show a mistake in a run's questions before its data is tokenized."""
    read_files(config.questions)
    for rule in (config.checkpoint.deploy, config.checkpoint.test):
        if QUESTION_ACCURACY in rule and not config.questions.path:
            log.warning("The rule %s will match no new checkpoint, as there is no --questions.path.", rule)
    data = [absolute_path(path) for source in config.data.sources for path in source.paths]
    for path in map(absolute_path, config.questions.path):
        if any(path.is_relative_to(each) or path.match(str(each)) for each in data):
            log.warning("%s lies in the training data, so the model may learn its answers. Move it elsewhere.", path)


def encode_files(
    generator: TextGenerator, files: Mapping[str, Sequence[Question]], chat: bool, quiet: bool = False
) -> dict[str, list[EncodedQuestion]]:
    from tokenloom.inference.text.questions import encode_questions

    encoded = {name: encode_questions(generator, questions, chat) for name, questions in files.items()}
    for name, questions in encoded.items():
        if not quiet and (truncation := generator.truncation([question.length for question in questions])):
            log.warning("%s: %s", name, truncation)
    return encoded


def accuracies(
    generator: TextGenerator, files: Mapping[str, Sequence[EncodedQuestion]], chat: bool, collectives: Collectives
) -> dict[str, float]:
    """The mean accuracy of the files, and of several also each one's. A collective: the workers share the questions."""
    from tokenloom.inference.text.questions import GROUP_SIZE, count_correct

    by_file = {}
    for name, questions in files.items():
        starts = range(0, len(questions), GROUP_SIZE)[collectives.rank :: collectives.world_size]
        try:
            correct = sum(count_correct(generator, questions[start : start + GROUP_SIZE], chat) for start in starts)
        except InputError as error:  # The logits are not numbers. Whether that ends a run is for its gradient to say.
            log.warning("%s: the questions count as wrong. %s", name, error)
            correct = 0
        by_file[f"{QUESTION_ACCURACY}/{name}"] = sum(collectives.all_gather(correct)) / len(questions)
    return {QUESTION_ACCURACY: sum(by_file.values()) / len(by_file)} | (by_file if len(by_file) > 1 else {})
