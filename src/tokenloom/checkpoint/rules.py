"""Rules that select one of a run's checkpoints, such as `latest`, `best` or `step:100`."""

import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenloom.checkpoint.format import MANIFEST, Checkpoint, scan
from tokenloom.checkpoint.retry import note_choice
from tokenloom.core.errors import DamagedError, InputError, require
from tokenloom.storage.run_folder import require_target

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]

QUESTION_ACCURACY = "question_accuracy"
"""The metric of `questions.path`. The best checkpoint by it is the highest, without a rule's saying so."""

_SYNTAX = re.compile(r"latest|(step|epoch):(\d{1,30})|best(?::([^:]+)(?::(min|max))?)?")


@dataclass(frozen=True)
class Rule:
    """latest, step:N, epoch:N, best, best:METRIC or best:METRIC:max. Anything else is a path."""

    kind: str
    number: int = 0
    metric: str = "val_loss"
    highest: bool = False

    @classmethod
    def parse(cls, text: str) -> "Rule":
        if match := _SYNTAX.fullmatch(text):
            _, number, metric, mode = match.groups()
            highest = mode == "max" if mode else str(metric).partition("/")[0] == QUESTION_ACCURACY
            return cls(text.partition(":")[0], int(number or 0), metric or "val_loss", highest)
        looks_like_rule = not text or re.match(r"(latest|step|epoch|best):", text)
        require(not looks_like_rule, f"{text!r} is not a checkpoint rule. A rule is {cls.__doc__}")
        return cls("path")

    def rank(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """The checkpoints that match, in order of preference. `checkpoints` must be sorted by step."""
        if self.kind == "best":
            scored = [c for c in checkpoints if math.isfinite(c.metrics.get(self.metric, math.nan))]
            return sorted(scored, key=lambda c: c.metrics[self.metric], reverse=self.highest)
        if self.kind in ("step", "epoch"):
            checkpoints = [c for c in checkpoints if getattr(c, self.kind) == self.number]
        return [] if self.kind == "path" else list(reversed(checkpoints))


def find_checkpoint(folder: StrPath, rule: str = "latest", search: Sequence[StrPath] = ()) -> Checkpoint:
    """The checkpoint that `rule` picks in `folder`, with its files verified.

    A damaged one is skipped with a warning, and the rule's next choice is taken. A relative
    path is looked for in each of `search`, by default in `folder`.
    """
    folder, parsed = Path(folder), Rule.parse(rule)
    if parsed.kind == "path":
        checkpoint = Checkpoint.open(find_path(rule, search or [folder], MANIFEST))
        checkpoint.verify()
        return checkpoint
    damaged: dict[Path, DamagedError] = {}

    def pass_over(path: Path, error: DamagedError) -> None:
        log.warning("%s Passing over that checkpoint.", error)
        damaged[path] = error

    if found := first_intact(folder, parsed, pass_over):
        note_choice(found.path)
        return found
    present = [_describe(c) for c in scan(folder)[0] if c.path not in damaged] + list(map(str, damaged.values()))
    raise InputError(f"No checkpoint in {folder} matches {rule!r}. {_listing(present)}")


def first_intact(folder: Path, rule: Rule, on_damage: Callable[[Path, DamagedError], None]) -> Checkpoint | None:
    """The rule's first choice whose files match their checksums. Each damaged one on the way goes to `on_damage`."""
    require_target(folder)
    checkpoints, broken = scan(folder)
    for path, error in broken.items():
        on_damage(path, error)
    for checkpoint in rule.rank(checkpoints):
        try:
            checkpoint.verify()
            return checkpoint
        except (DamagedError, FileNotFoundError) as error:
            if not checkpoint.path.exists():  # A running trainer has pruned it, and so has saved a newer one.
                return first_intact(folder, rule, on_damage)
            if isinstance(error, FileNotFoundError):
                raise
            on_damage(checkpoint.path, error)
    return None


def find_path(name: str, search: Sequence[StrPath], holding: str = "") -> Path:
    """The first `name` in the folders of `search` that exists, and has a file `holding` if given."""
    places = [Path(folder).expanduser() for folder in search]
    for place in places:
        if ((path := place / Path(name).expanduser()) / holding).exists():
            return path
    present = [str(checkpoint.path) for place in places for checkpoint in scan(place)[0]]
    raise InputError(f"There is no checkpoint {name} in {', '.join(map(str, places))}. {_listing(present)}")


def _describe(checkpoint: Checkpoint) -> str:
    facts = ({} if checkpoint.epoch is None else {"epoch": checkpoint.epoch}) | checkpoint.metrics
    return "  ".join([checkpoint.path.name, *(f"{name} {value:.4g}" for name, value in facts.items())])


def _listing(lines: Sequence[str]) -> str:
    return "\n  ".join(["What is there:", *lines]) if lines else "There are no checkpoints there."
