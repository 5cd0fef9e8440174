"""A run's robot settings against a translator that exists already."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tokenloom.checkpoint.locate import Origin
from tokenloom.control.config import FREE
from tokenloom.core.errors import require
from tokenloom.core.settings import to_dict
from tokenloom.train.config import TrainConfig

if TYPE_CHECKING:
    from tokenloom.control.translator import Translator


def inherited_translator(config: TrainConfig, origin: Origin | None) -> Translator | None:
    """Weights keep the codec and the normalisation that they were trained with. Settings that deny it are refused."""
    if origin is None:
        return None
    from tokenloom.control.describe import disagreements
    from tokenloom.control.translator import Translator

    translator = Translator.read(origin.path, origin.record["policy"])
    stored, given = to_dict(translator.settings), to_dict(config.policy)
    changes = [
        f"policy.{k}: {stored[k]} -> {value}" for k, value in given.items() if k not in FREE and stored[k] != value
    ]
    for source in config.data.sources:
        nearest = min((disagreements(robot, source.robot or config.robot) for robot in translator.robots), key=len)
        changes.extend(nearest)
    require(
        not changes,
        f"These settings would give other meanings to the inputs and ids of {origin.path}: {'; '.join(changes)}. "
        "Undo that, or start afresh in a new --out.",
    )
    return translator


def with_free_settings(translator: Translator, config: TrainConfig, numbers: list[int]) -> Translator:
    """With the run's own way of acting, and each robot's limits. `numbers` gives the robot of each source."""
    given = {name: value for name, value in to_dict(config.policy).items() if name in FREE}
    robots = list(translator.robots)
    for source, number in zip(config.data.sources, numbers, strict=True):
        own = source.robot or config.robot
        limits = {name: getattr(own, name) for name in ("low", "high") if getattr(own, name)}
        robots[number] = replace(robots[number], settings=replace(robots[number].settings, **limits))
    return replace(translator, settings=replace(translator.settings, **given), robots=tuple(robots))
