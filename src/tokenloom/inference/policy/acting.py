"""The settings of a stored policy that may change without training it again: its limits, and how it samples.

A checkpoint never changes, and holds them as they were when it was saved. Its run's config.toml has the present ones.
"""

from collections.abc import Mapping
from typing import Any

from tokenloom.checkpoint.locate import Origin
from tokenloom.checkpoint.recovery import run_settings
from tokenloom.core.errors import require, suggest
from tokenloom.core.settings import from_dict, to_dict
from tokenloom.data.shared import store_of_run
from tokenloom.robot.config import PolicyConfig, RobotConfig, changeable, source_robots
from tokenloom.robot.processor import Processor
from tokenloom.storage.run_folder import RunFolder, run_around


def current_processor(model: Origin) -> Processor:
    """A stored policy's processor, with the present settings of the run that it lies in, if it lies in one."""
    processor = Processor.read(model.path, model.assets["policy"])
    run = run_around(model.path)
    if run is None or not (config := run_settings(run)):
        return processor
    sources = [source.get("robot") for source in config.get("data", {}).get("mix") or [{}]]
    own = [None if each is None else from_dict(RobotConfig, each, "robot.") for each in sources]
    robots = source_robots(own, from_dict(RobotConfig, config.get("robot", {}), "robot."))
    policy = from_dict(PolicyConfig, config.get("policy", {}), "policy.")
    return processor.with_settings(
        policy, dict(zip(_robot_numbers(processor, run, config, robots), robots, strict=True))
    )


def with_limits(processor: Processor, limits: Mapping[str, Any], robot: str | None) -> Processor:
    """The processor with a caller's limits, which are named as in the `robot` settings, on one robot or on all."""
    names = [each.name for each in processor.robots]
    allowed = changeable(RobotConfig)
    require(robot in (None, *names), f"There is no robot {robot!r}. {suggest(str(robot), names)}")
    require(isinstance(limits, Mapping), f"limits must be a dict such as {{'high': [1.0]}}, not {limits!r:.60}.")
    for name in limits:
        require(name in allowed, f"There is no limit {name!r}. {suggest(str(name), allowed)}")
    values = {name: value.tolist() if hasattr(value, "tolist") else to_dict(value) for name, value in limits.items()}
    for name, value in values.items():  # One number is a list of one.
        values[name] = [value] if getattr(RobotConfig, name) == () and isinstance(value, int | float) else value
    given = from_dict(RobotConfig, values, "robot.")
    return processor.with_settings(PolicyConfig(), {n: given for n, name in enumerate(names) if robot in (None, name)})


def _robot_numbers(
    processor: Processor, run: RunFolder, settings: Mapping[str, Any], robots: list[RobotConfig]
) -> list[int]:
    """Which of the processor's robots each source of the run has, or -1 if that is no longer known."""
    names = [robot.name for robot in processor.robots]
    if len(names) == 1:
        return [0] * len(robots)
    if store := store_of_run(run, settings):
        numbers = [source.get("robot") for source in store.record["sources"]]
        if len(numbers) == len(robots) and set(numbers) <= set(range(len(names))):
            return numbers
    return [names.index(robot.name) if robot.name in names else -1 for robot in robots]
