import pytest
from documents import read_documents


@pytest.fixture
def read(tmp_path):
    """Save `content` under `name`, and return the texts of its documents."""

    def read(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ["".join(document.pieces) for document in read_documents([path], **options)]

    return read
