import pytest
from helpers import sentences, tiny
from pretrained import write_records

from tokenloom import prepare_data


@pytest.fixture(scope="session")
def store(tmp_path_factory, corpus):
    """The data of `finished_run`. Copy it before changing it."""
    return prepare_data(tiny(tmp_path_factory.mktemp("prepared") / "store", corpus))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    records = [{"instruction": text, "output": text[::-1], "mood": "calm"} for text in sentences(40)]
    return write_records(tmp_path_factory.mktemp("chats") / "chats.jsonl", records)
