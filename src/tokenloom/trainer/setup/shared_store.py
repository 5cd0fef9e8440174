from tokenloom.config.train import TrainConfig


def with_prepared_settings(given: TrainConfig) -> TrainConfig:
    return given
