import socket

import pytest


@pytest.fixture
def port():
    """A free port. It stays bound, so that no other test is given it, and SO_REUSEADDR lets PyTorch listen on it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]
