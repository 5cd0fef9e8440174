"""Deleting the checkpoints that are no longer wanted, and setting damaged ones aside."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tokenloom.checkpoint.format import Checkpoint, scan
from tokenloom.checkpoint.rules import Rule, StrPath
from tokenloom.core.errors import DamagedError, require_integer
from tokenloom.storage.atomic import discard, unused_name

log = logging.getLogger(__name__)


def prune_checkpoints(
    folder: StrPath, keep: int, *, keep_every: int = 0, rules: Sequence[str] = ("best",)
) -> list[Path]:
    """Delete all but the last `keep`, each multiple of `keep_every`, and what each rule picks.

    A folder that is not a checkpoint is neither counted nor deleted. Returns what was deleted.
    """
    require_integer("keep", keep)
    checkpoints, _ = scan(Path(folder))
    kept = checkpoints[-keep:] + [c for c in checkpoints if keep_every and c.step % keep_every == 0]
    for rule in rules:
        kept += Rule.parse(rule).rank(checkpoints)[:1] + [c for c in checkpoints if c.path.name == Path(rule).name]
    doomed = [checkpoint.path for checkpoint in checkpoints if checkpoint not in kept]
    for path in doomed:
        discard(path)
    return doomed


def first_intact(folder: Path, choose: Rule) -> Checkpoint | None:
    """The rule's first undamaged choice. What is damaged is renamed out of the way, never deleted."""
    checkpoints, broken = scan(folder)
    for path, error in broken.items():
        set_aside(path, error)
    for checkpoint in choose.rank(checkpoints):
        try:
            checkpoint.verify()
            return checkpoint
        except DamagedError as error:
            set_aside(checkpoint.path, error)
    return None


def set_aside(path: Path, error: DamagedError) -> None:
    aside = path.rename(unused_name(path.with_name(f"damaged-{path.name}")))
    log.warning("%s It is set aside as %s, and not used.", error, aside.name)
