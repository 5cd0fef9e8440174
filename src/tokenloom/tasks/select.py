"""Whether a run's files hold text, chats or episodes."""

from dataclasses import replace

from tokenloom.checkpoint.locate import Origin
from tokenloom.config.train import TrainConfig
from tokenloom.core.errors import require
from tokenloom.data.config import DataConfig
from tokenloom.data.text.writer import Documents
from tokenloom.robot.config import PolicyConfig, RobotConfig
from tokenloom.sources.robot.episodes import is_robot_data
from tokenloom.sources.text.chats import chat_kind
from tokenloom.sources.text.files import find_files
from tokenloom.tasks.overrides import Overrides
from tokenloom.text.config import TokenizerConfig


def with_kind(config: TrainConfig, parts: Overrides, documents: Documents | None, origin: Origin | None) -> TrainConfig:
    """Settle the kind, and refuse the settings and the weights of another."""
    data = _detected(config) if config.data.kind is None and config.data.sources else config.data
    if data.kind == "robot":
        own = parts.model, parts.examples, parts.tokenizer, documents
        require(all(part is None for part in own), "A policy takes its data from files, and builds its own network.")
        require(
            config.tokenizer == TokenizerConfig(),
            "Robot data takes no tokenizer settings. Set data.kind if it is text.",
        )
    else:
        unused = [
            name for name in ("robot", "policy", "rollout") if getattr(config, name) != getattr(TrainConfig, name)
        ]
        require(not unused, f"The settings of {', '.join(unused)} are for robot data.")
    was = "robot" if origin and "policy" in origin.record else "text"
    require(not origin or (was == "robot") == (data.kind == "robot"), f"These weights were trained on {was} data.")
    return replace(config, data=data)


def _detected(config: TrainConfig) -> DataConfig:
    """Settings that only one kind has decide it. Otherwise the first files do."""
    data, first = config.data, config.data.sources[0]
    described = (config.robot, config.policy) != (RobotConfig(), PolicyConfig())
    if described or any(source.actions or source.states or source.robot for source in data.sources):
        return replace(data, kind="robot")
    if any(source.column for source in data.sources):
        return replace(data, kind="text")
    if is_robot_data(first.path):
        return replace(data, kind="robot")
    return replace(data, kind=chat_kind(find_files(first.path), first.encoding) or "text")
