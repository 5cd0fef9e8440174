import contextlib
import threading

import msgpack
import numpy as np
import pytest
from serving import packed
from websockets.sync.client import connect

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


@pytest.fixture
def dial():
    """Opens a connection, and gives its metadata and a function that asks, on the wire as openpi's client does."""
    with contextlib.ExitStack() as stack:

        def open_connection(address, **options):
            socket = stack.enter_context(connect(f"ws://{address}", proxy=None, open_timeout=120, **options))

            def ask(message):
                socket.send(msgpack.packb(message, default=packed) if isinstance(message, dict) else message)
                if isinstance(answer := socket.recv(), str):
                    return answer
                actions = msgpack.unpackb(answer)["actions"]
                return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"])

            return msgpack.unpackb(socket.recv()), ask

        yield open_connection
