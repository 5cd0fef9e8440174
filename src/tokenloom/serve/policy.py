"""The policy server, with openpi's protocol: msgpack over a WebSocket.

The server first sends its metadata, and then answers each observation with actions.
"""

import asyncio
import contextlib
import copy
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import msgpack
import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from tokenloom.core.errors import InputError, require
from tokenloom.inference.policy.policy import Policy, warm_up
from tokenloom.serve.config import ServeConfig

log = logging.getLogger(__name__)

_RESET_KEYS = ("command", "robot", "seed")


def policy_routes(policy: Policy, name: str, config: ServeConfig) -> APIRouter:
    router, worker = APIRouter(), ThreadPoolExecutor(1)  # Inference runs in one thread, off the event loop.
    connections: set[Connection] = set()
    policy.execute = policy.execute if config.execute is None else config.execute
    require(1 <= policy.execute <= policy.horizon, f"--execute must be between 1 and the horizon, {policy.horizon}.")
    warm_up(policy)
    metadata = {"model": name, "robots": policy.robots, "action_horizon": 1 if config.stepwise else policy.execute}

    @router.websocket("/")
    async def serve_client(socket: WebSocket) -> None:
        if len(connections) >= config.max_queue:
            return await socket.close(1013, "Too many connections.")
        connections.add(connection := Connection(policy, config.stepwise))
        try:
            await socket.accept()
            await socket.send_bytes(msgpack.packb(metadata))
            while (message := await socket.receive())["type"] != "websocket.disconnect":
                reply = await asyncio.wrap_future(worker.submit(connection.answer, message.get("bytes")))
                await (socket.send_text(reply) if isinstance(reply, str) else socket.send_bytes(reply))
        except WebSocketDisconnect:
            return None
        finally:
            connections.discard(connection)

    return router


class Connection:
    """One client's episode. The network is shared with the other connections."""

    def __init__(self, policy: Policy, stepwise: bool) -> None:
        self._policy, self._stepwise, self._begun = copy.copy(policy), stepwise, False
        self._policy.reset()

    def answer(self, message: bytes | None) -> bytes | str:
        """The packed actions for an observation, or else an error as text, which openpi's client raises."""
        start = time.perf_counter()
        try:
            actions = self._act(_unpack(message))
        except (TypeError, ValueError) as error:  # InputError, or numpy's complaint about a value from the client.
            return str(error).encode(errors="replace").decode()[:1000]
        except Exception:
            log.exception("The policy failed.")
            return "The policy failed. The server's log says why."
        array = {b"__ndarray__": True, b"data": actions.tobytes(), b"dtype": actions.dtype.str, b"shape": actions.shape}
        return msgpack.packb({"actions": array, "server_timing": {"infer_ms": 1000 * (time.perf_counter() - start)}})

    def _act(self, observation: dict[str, Any]) -> np.ndarray:
        policy, reset = self._policy, observation.get("reset")
        require(reset is None or isinstance(reset, int), "reset must be true or false.")
        options = {key: observation[key] for key in _RESET_KEYS if key in observation}
        if reset or (options and not self._begun):
            policy.reset(**options)
            self._begun = False
        if self._stepwise:
            frames = [policy.act(observation)]
        else:
            frames = list(islice(policy.stream(observation, observation.get("executed")), policy.execute))
        self._begun = True  # Only now, since an observation that was refused does not begin an episode.
        return np.stack(frames)


def _unpack(message: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError, KeyError, msgpack.UnpackException):
        if isinstance(observation := msgpack.unpackb(message, object_hook=_unpack_array), dict):
            return observation
    raise InputError("An observation must be a msgpack map, with arrays of numbers as openpi's client packs them.")


def _unpack_array(value: dict[Any, Any]) -> Any:
    """Rebuild a numpy value as openpi packs it. An array is read from exactly its own bytes, and never unpickled."""
    if b"__ndarray__" not in value:
        return value[b"data"] if b"__npgeneric__" in value else value
    return np.frombuffer(value[b"data"], np.dtype(value[b"dtype"])).reshape(value[b"shape"])
