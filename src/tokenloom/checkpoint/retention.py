"""Deleting the checkpoints that are no longer wanted, and setting damaged ones aside."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tokenloom.checkpoint.format import scan
from tokenloom.checkpoint.rules import Rule, StrPath
from tokenloom.core.errors import DamagedError, require_integer
from tokenloom.storage.atomic import discard, rename_aside

log = logging.getLogger(__name__)


def prune_checkpoints(
    folder: StrPath, keep: int, *, keep_every: int = 0, rules: Sequence[str] = ("best",)
) -> list[Path]:
    """Delete all but the last `keep`, each multiple of `keep_every`, and what each rule picks.

    A folder that is not a checkpoint is neither counted nor deleted, nor is what a link leads to. Returns what was
    deleted.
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


def set_aside(path: Path, error: DamagedError) -> None:
    """Rename a damaged checkpoint out of the way. It is never deleted."""
    aside = rename_aside(path, "damaged")
    log.warning("%s It is set aside as %s, and not used.", error, aside.name)
