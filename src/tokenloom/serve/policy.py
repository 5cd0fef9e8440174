"""openpi's protocol for a policy: msgpack over a WebSocket. First the metadata, then an answer to each observation."""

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
from tokenloom.inference.policy.policy import Policy
from tokenloom.serve.config import ServeConfig

log = logging.getLogger(__name__)

_RESET_KEYS = ("command", "robot", "seed")


def policy_routes(policy: Policy, name: str, config: ServeConfig) -> APIRouter:
    router, worker = APIRouter(), ThreadPoolExecutor(1)
    connections: set[Policy] = set()
    policy.execute = policy.execute if config.execute is None else config.execute
    require(1 <= policy.execute <= policy.horizon, f"--execute must be between 1 and the horizon, {policy.horizon}.")
    policy._warm_up()
    metadata = {"model": name, "robots": policy.robots, "action_horizon": 1 if config.stepwise else policy.execute}

    @router.websocket("/")
    async def converse(socket: WebSocket) -> None:
        if len(connections) >= config.max_queue:
            return await socket.close(1013, "Too many connections.")
        connections.add(own := copy.copy(policy))  # The network is shared, and the episode is its own.
        own.reset()
        try:
            await socket.accept()
            await socket.send_bytes(msgpack.packb(metadata))
            while (message := await socket.receive())["type"] != "websocket.disconnect":
                reply = await asyncio.wrap_future(worker.submit(_answer, own, message.get("bytes"), config.stepwise))
                await (socket.send_text(reply) if isinstance(reply, str) else socket.send_bytes(reply))
        except WebSocketDisconnect:
            return None
        finally:
            connections.discard(own)

    return router


def _answer(policy: Policy, message: bytes | None, stepwise: bool) -> bytes | str:
    """Text is an error, on which the client raises."""
    start = time.perf_counter()
    try:
        observation = _unpack(message)
        options = {key: observation[key] for key in _RESET_KEYS if key in observation}
        reset = observation.get("reset")
        require(reset is None or isinstance(reset, int), "reset must be true or false.")
        begun = any(episode.plans for episode in policy._episodes)  # An observation that was refused begins nothing.
        if reset or (options and not begun):
            policy.reset(**options)
        if stepwise:
            frames = [policy.act(observation)]
        else:
            frames = list(islice(policy.stream(observation, observation.get("executed")), policy.execute))
    except (InputError, TypeError, ValueError) as error:
        return str(error).encode(errors="replace").decode()[:1000]
    except Exception:
        log.exception("The policy failed.")
        return "The policy failed. The server's log says why."
    actions = np.stack(frames)
    packed = {b"__ndarray__": True, b"data": actions.tobytes(), b"dtype": actions.dtype.str, b"shape": actions.shape}
    return msgpack.packb({"actions": packed, "server_timing": {"infer_ms": 1000 * (time.perf_counter() - start)}})


def _unpack(message: bytes | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError, KeyError, msgpack.UnpackException):
        if isinstance(observation := msgpack.unpackb(message, object_hook=_revive), dict):
            return observation
    raise InputError("An observation must be a msgpack map, with arrays of numbers as openpi's client packs them.")


def _revive(value: dict[Any, Any]) -> Any:
    """An array is read from exactly its own bytes, and never as objects."""
    if b"__ndarray__" not in value:
        return value[b"data"] if b"__npgeneric__" in value else value
    return np.frombuffer(value[b"data"], np.dtype(value[b"dtype"])).reshape(value[b"shape"])
