import pytest
from robots import reaching, tiny_policy

from tokenloom import train


@pytest.fixture(scope="session")
def episodes(tmp_path_factory):
    return reaching(tmp_path_factory.mktemp("episodes") / "reach.jsonl")


@pytest.fixture(scope="session")
def policy_run(tmp_path_factory, episodes):
    """Barely trained, and shared by many tests."""
    out = tmp_path_factory.mktemp("policy") / "run"
    train(tiny_policy(out, episodes))
    return out
