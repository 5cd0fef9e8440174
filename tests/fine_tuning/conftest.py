import pytest
from helpers import sentences
from pretrained import save_tiny, write_records


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """As chats, these are instructions with an output."""
    records = [{"instruction": s, "output": s, "chosen": "the red cat.", "rejected": f"a {s}"} for s in sentences(60)]
    return write_records(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", records)
