import contextlib
import threading

import pytest

from tokenloom.serve.config import ServeConfig
from tokenloom.serve.server import build_server, listen


@pytest.fixture
def serve():
    """Starts a real server on a free loopback port, and gives its address."""
    with contextlib.ExitStack() as stack:

        def start(model, **settings):
            config = ServeConfig(port=0, **settings)
            listener, server = stack.enter_context(listen(config)), build_server(model, "toy", config)
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"127.0.0.1:{listener.getsockname()[1]}"

        yield start
