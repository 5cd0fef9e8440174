"""Reading a run whose own files are damaged. Its checkpoints hold the settings too, and show how far it has come."""

import logging
import re
from typing import Any

from tokenloom.checkpoint.format import Checkpoint, scan
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.charset import read_small_text
from tokenloom.core.errors import InputError
from tokenloom.core.toml import parse_toml
from tokenloom.storage.atomic import rename_aside
from tokenloom.storage.run_folder import RunFolder, read_log

log = logging.getLogger(__name__)

EDIT_ADVICE = "Correct the file, or delete it to go back to the settings in the run's latest checkpoint."

_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f]")
# Each config.toml that a run writes begins with these words, and has that setting in its last section.
_FIRST_WORDS = 'out = "'
_LAST_SETTING = re.compile(r'\bwandb\s*=(.*\n|.*".*")')


def run_settings(run: RunFolder) -> dict[str, Any]:
    """The table of the run's config.toml. If that is damaged, the settings in its latest checkpoint, with a warning.

    It is empty for a run that has neither.
    """
    if (damage := _damage(run)) is None:
        try:
            return parse_toml(run.config)
        except InputError as error:
            raise InputError(f"{error} {EDIT_ADVICE}") from None
    for checkpoint in reversed(scan(run.checkpoints)[0]):
        if state := trainer_state(checkpoint):
            log.warning(f"{damage} The settings in {checkpoint.path.name} are used instead, without any later change.")
            return state.config
    if run.config.exists():
        log.warning("%s No checkpoint holds the settings either.", damage)
    return {}


def set_aside_damaged_settings(run: RunFolder) -> None:
    """Rename a damaged config.toml out of the way of the one that a launch writes."""
    if run.config.exists() and _damage(run):
        log.warning("The damaged file is kept as %s.", rename_aside(run.config, "damaged").name)


def warn_of_gaps(run: RunFolder, checkpoint: Checkpoint) -> None:
    """Say so if metrics.jsonl lacks steps that the run has trained on its way to `checkpoint`."""
    state = trainer_state(checkpoint)
    starts = [line["step"] for line, _ in read_log(run.launches)]
    if state is None or not starts:
        return
    loop = state.config.get("train", {})
    if loop.get("start_epoch") or loop.get("start_batch"):  # Any launch may have skipped ahead, so the last one counts.
        starts = [max((step for step in starts if step < checkpoint.step), default=checkpoint.step)]
    trained = range(min(starts) + 1, checkpoint.step + 1)
    logged = {line["step"] for line, _ in read_log(run.metrics) if line["step"] in trained}
    if first := next((step for step in trained if step not in logged), None):
        log.warning(
            f"{run.metrics} is cut or damaged: it lacks {len(trained) - len(logged):,} of the steps from {first:,} to "
            f"{checkpoint.step:,}. The weights are not affected."
        )


def _damage(run: RunFolder) -> str | None:
    """What a failing disk or a broken copy has done to config.toml. A mistake in a whole file is a user's edit."""
    if not run.config.is_file():
        return f"{run.config} is missing."
    try:
        text = read_small_text(run.config, "settings file")
    except InputError as error:
        return str(error)
    if _NOT_TEXT.search(text):
        return f"{run.config} is damaged: it is not text."
    if _LAST_SETTING.search(text):
        return None
    try:
        is_own = parse_toml(run.config) and not text.startswith(_FIRST_WORDS)  # A user wrote it from scratch.
    except InputError as error:
        return f"{run.config} is damaged, and lacks its end. {error}"
    return None if is_own else f"{run.config} is damaged: it is cut short before tracking.wandb."
