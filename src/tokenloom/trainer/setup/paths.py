"""The paths in a run's settings, as the run stores them."""

from dataclasses import replace

from tokenloom.config.train import TrainConfig
from tokenloom.sources.io.hub_names import hub_name
from tokenloom.sources.io.hub_sets import pinned
from tokenloom.sources.io.walk import absolute_path
from tokenloom.storage.run_folder import RunFolder


def with_absolute_paths(config: TrainConfig, folder: RunFolder) -> TrainConfig:
    """With absolute paths and the commits of Hub data sets, the stored settings name the same data anywhere."""
    config, template = replace(config, data=config.data.map_paths(_stored_path)), config.tokenizer.chat_template
    if template != "default":
        config = replace(config, tokenizer=replace(config.tokenizer, chat_template=template and _absolute(template)))
    questions = replace(config.questions, path=tuple(map(_absolute, config.questions.path)))
    return replace(config, out=str(folder.path), questions=questions)


def _stored_path(path: str) -> str:
    name = hub_name(path)
    return pinned(path, name) if name else _absolute(path)


def _absolute(path: str) -> str:
    return str(absolute_path(path))
