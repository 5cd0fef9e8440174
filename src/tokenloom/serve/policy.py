"""The policy server, with openpi's protocol: msgpack over a WebSocket.

The server first sends its metadata, and then answers each observation with actions.
"""

import asyncio
import contextlib
import copy
import logging
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgpack
import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from tokenloom.actions.inputs import as_array
from tokenloom.core.errors import InputError, require
from tokenloom.inference.policy.policy import MAX_FRAMES, Policy, is_older, warm_up
from tokenloom.robot.observation import read_observation
from tokenloom.serve.clients import ClientAdapter
from tokenloom.serve.config import ServeConfig

log = logging.getLogger(__name__)

_RESET_KEYS = ("command", "robot", "seed")
_LONGEST_CLIENT_HORIZON = 50  # The chunk length of openpi's own models, which its clients therefore stay within.


def policy_routes(policy: Policy, name: str, config: ServeConfig) -> APIRouter:
    router, worker = APIRouter(), ThreadPoolExecutor(1)  # Inference runs in one thread, off the event loop.
    connections: set[Connection] = set()
    if config.execute is not None:
        require(1 <= config.execute <= MAX_FRAMES, f"--execute must be between 1 and {MAX_FRAMES:,}.")
        policy.execute = min(config.execute, policy.horizon)
    frames, expected = _answer_lengths(policy, config)
    if expected > policy.horizon:
        log.warning(f"The policy plans {policy.horizon} frames, so the rest of each answer holds the robot still.")
    warm_up(policy)
    metadata = {"model": name, "robots": policy.robots, "action_horizon": expected, "answer_frames": frames}
    metadata |= {"fps": policy.fps, "limits": policy.limits, "cameras": policy.cameras}
    if config.reset_pose:
        metadata["reset_pose"] = list(config.reset_pose)

    @router.websocket("/")
    async def serve_client(socket: WebSocket) -> None:
        if len(connections) >= config.max_queue:
            return await socket.close(1013, "Too many connections.")
        connections.add(connection := Connection(policy, config, frames, expected))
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
            connection.log_interventions()

    return router


def _answer_lengths(policy: Policy, config: ServeConfig) -> tuple[int, int]:
    """The frames in an answer, and how many of them a client is expected to execute."""
    expected = 1 if config.stepwise else config.execute or policy.execute
    if (frames := config.answer_frames) is not None:
        require(1 <= frames <= MAX_FRAMES, f"--answer-frames must be between 1 and {MAX_FRAMES:,}.")
        require((config.execute or 0) <= frames, "--execute cannot exceed --answer-frames.")
        return frames, min(expected, frames)
    if config.stepwise or config.execute or is_older(policy):
        return expected, expected
    # openpi's clients take as many frames as they like, and fail in mid-motion on an answer that has fewer.
    return max(policy.horizon, _LONGEST_CLIENT_HORIZON), expected


def most_image_bytes(policy: Policy) -> int:
    """The room that a message gets for images: for each camera, a frame of floats at the recorded size."""
    return sum(3 * 4 * math.prod(camera["recorded"]) for camera in policy.cameras.values())


class Connection:
    """One client's episode. The network is shared with the other connections."""

    def __init__(self, policy: Policy, config: ServeConfig, frames: int, expected: int) -> None:
        """An answer has up to `frames` actions, of which the client is `expected` to execute some."""
        self._policy = copy.copy(policy)
        self._config = config
        self._frames = frames
        self._expected = expected
        self._policy.interventions, self._begun, self._executes_all = Counter(), False, False
        self._adapter = ClientAdapter(list(policy.cameras), config)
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
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        counts = dict(self._policy.interventions)
        return msgpack.packb({"actions": array, "server_timing": timing, "interventions": counts})

    def log_interventions(self) -> None:
        if counts := ", ".join(f"{kind} {count:,}" for kind, count in self._policy.interventions.items()):
            log.info(f"A client has left. The safety limits stepped in: {counts}.")

    def _act(self, observation: dict[str, Any]) -> np.ndarray:
        policy, reset = self._policy, observation.get("reset")
        require(reset is None or isinstance(reset, int), "reset must be true or false.")
        prefix = observation.pop("prefix", None)  # It must go first, as that of a batch has the axes of an image.
        require(prefix is None or not self._config.stepwise, "A prefix needs chunks, and the server has --stepwise.")
        states = read_observation(observation, sees=bool(policy.cameras)).states
        count, most = math.prod(states.shape[:-1]), self._config.max_states
        require(count <= most, f"The message has {count:,} states, and the limit is {most:,}. --max-states raises it.")
        options = {key: observation[key] for key in _RESET_KEYS if key in observation}
        if (options or reset is not None) and "executed" not in observation and not self._config.answer_frames:
            self._executes_all = True  # This client knows our protocol, so it needs no frames to spare.
        frames = self._expected if self._executes_all and prefix is None else self._frames
        observation = self._adapter.adapt(observation, frames)
        if reset or (options and not self._begun):
            policy.reset(**options)
            self._begun = False
        if self._config.stepwise:
            actions = policy.act(observation)[None]
        else:
            executed, prefix = observation.get("executed"), _batch_first(prefix)
            chunk = policy.plan(observation, executed, frames=frames, expected=self._expected, prefix=prefix)
            actions = np.moveaxis(chunk, -2, 0)  # Frames come first, also in a batch.
        self._begun = True  # Only now, since an observation that was refused does not begin an episode.
        return actions


def _batch_first(prefix: Any) -> np.ndarray | None:
    """A message's prefix as `Policy.plan` takes it. That of a batch is sent as (K, N, D), like an answer."""
    if prefix is None:
        return None
    actions = as_array(prefix, "prefix")
    return actions.swapaxes(0, 1) if actions.ndim == 3 else actions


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
