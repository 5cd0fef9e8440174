"""How far the run of a checkpoint has come."""

from typing import NamedTuple

from tokenloom.checkpoint.format import scan
from tokenloom.checkpoint.locate import Located
from tokenloom.checkpoint.recovery import run_settings
from tokenloom.checkpoint.trainer_state import trainer_state
from tokenloom.core.settings import convert, flatten


class Standing(NamedTuple):
    step: int
    planned_steps: int
    finished: bool
    """Whether the budget is spent, or early stopping has ended the run."""


def standing(found: Located) -> Standing | None:
    """That of the run, if one was named, whichever checkpoint its rule picked. Or else that of the checkpoint itself.

    None for weights that the trainer did not save as a checkpoint.
    """
    last, run = found.checkpoint, found.run
    if last and run and found.rule != "latest":
        last = [last, *scan(run.checkpoints)[0]][-1]
    if last is None or (state := trainer_state(last)) is None:
        return None
    # A launch may have raised the budget or the patience, and not have saved yet.
    settings = flatten(state.config) | flatten(run_settings(run) if run else {})
    steps, patience = (convert(int, settings.get(key, 0), key) for key in ("train.steps", "validation.patience"))
    return Standing(last.step, steps, state.progress.is_finished(last.step, steps, patience))
