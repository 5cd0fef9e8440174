"""The lock on a folder, also where the file system has no flock."""

import errno
import fcntl
import os
import socket

import pytest

from tokenloom import InputError
from tokenloom.storage.lock import locked

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


@pytest.fixture
def without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)


def refusal(folder):
    with pytest.raises(InputError, match="Another process is using") as error, locked(folder, 0):
        pass
    return str(error.value)


def test_a_folder_has_one_holder_at_a_time(tmp_path):
    for _ in range(2):
        with locked(tmp_path, 0):
            assert str(tmp_path / ".lock") in refusal(tmp_path)


@pytest.mark.usefixtures("without_flock")
def test_a_lock_that_outlives_its_process_is_named_with_its_holder(tmp_path):
    with locked(tmp_path, 0):
        assert f"held by process {os.getpid()} on {socket.gethostname()}" in refusal(tmp_path)
        left = (tmp_path / ".lock").read_text().replace(socket.gethostname(), "node-17")
    (tmp_path / ".lock").write_text(left)  # As a process that was killed on another machine leaves it.
    assert f"{tmp_path / '.lock'}, held by process {os.getpid()} on node-17. If no such" in refusal(tmp_path)
    (tmp_path / ".lock").unlink()
    with locked(tmp_path, 0):
        refusal(tmp_path)
