import pytest
from looking import seeing, write_views
from robots import LEARNING

from tokenloom import train


@pytest.fixture(scope="session")
def views(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("views") / "views.npz")


@pytest.fixture(scope="session")
def skilled_run(tmp_path_factory):
    """It has learned to go where its camera shows the goal."""
    folder = tmp_path_factory.mktemp("skilled")
    changes = LEARNING | {"train.steps": 300, "robot.tolerance": [0.02], "policy.history": 1}
    train(seeing(folder / "run", write_views(folder / "views.npz", 150), changes))
    return folder / "run"
