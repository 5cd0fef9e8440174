"""The settings of the inference server. Each is also a flag of `tokenloom serve`."""

import ipaddress
import math
import re
from dataclasses import dataclass

from tokenloom.core.errors import require, require_integer

_TEXT_SETTINGS = ("max_prompt_tokens", "max_new_tokens", "max_batch")
_POLICY_SETTINGS = ("execute", "answer_frames", "task", "reset_pose", "turned_images", "stepwise", "max_states")


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    """Where the server listens, and the limits that it puts on requests."""

    host: str = "127.0.0.1"
    """The address to listen on. Any address other than a loopback one needs an API key."""
    port: int = 8000
    """The TCP port to listen on. 0 picks a free port."""
    api_key: str | None = None
    """The API key that clients must send. Default: $TOKENLOOM_API_KEY, which unlike a flag other users cannot see."""
    allowed_origins: tuple[str, ...] = ()
    """CORS: the origins whose web pages may call the server, such as http://localhost:3000. '*' admits every page."""
    max_body_bytes: int = 8_000_000
    """The size limit of an HTTP request body or a WebSocket message, in bytes, apart from a policy's images."""
    max_prompt_tokens: int = 4096
    """The most tokens that a request's prompt may have."""
    max_new_tokens: int = 1024
    """The most new tokens that a request may ask for."""
    max_batch: int = 16
    """Continuous batching: the most sequences that are decoded together, each with its own KV cache."""
    max_queue: int = 64
    """The most sequences that may wait for a place in the batch. For a policy, it limits the open connections."""
    execute: int | None = None
    """The frames that a policy's client executes of each answer, which then has just so many. Default: the policy's."""
    answer_frames: int | None = None
    """The exact number of frames in each answer, for a client that wants more than it executes, as DROID's wants 10."""
    task: str | None = None
    """The task's text for a policy, if its client sends no prompt, as openpi's ALOHA clients do not."""
    reset_pose: tuple[float, ...] = ()
    """The six joint angles, in radians, that openpi's ALOHA client moves both arms to first. Default: the client's."""
    turned_images: bool | None = None
    """Whether images come turned 180° from the recorded ones. Default: only openpi's, for a policy of LIBERO's HDF5."""
    stepwise: bool = False
    """Make a policy answer each observation with one action, as `Policy.act` does, so that it sees every frame."""
    max_states: int = 64
    """The most states that one message to a policy may have, since other robots wait while it is answered."""

    def unused_flags(self, is_text: bool) -> list[str]:
        """The flags that differ from their defaults, and are only for the other kind of model."""
        names = _POLICY_SETTINGS if is_text else _TEXT_SETTINGS
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) != getattr(ServeConfig, name)]

    @property
    def origins(self) -> set[str]:
        """`allowed_origins` as browsers send them."""
        return {origin.lower().removesuffix("/") for origin in self.allowed_origins}

    def __post_init__(self) -> None:
        for origin in self.origins:
            is_origin = re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*,]+", origin)
            require(is_origin, f"--allowed-origins takes SCHEME://HOST[:PORT] with no path, or '*', not {origin!r}.")
        for name in ("max_body_bytes", "max_prompt_tokens", "max_new_tokens", "max_batch", "max_queue", "max_states"):
            require_integer(f"--{name.replace('_', '-')}", getattr(self, name))
        require(0 <= self.port < 1 << 16, f"--port must be between 0 and 65535, not {self.port}.")
        require(not (self.stepwise and self.answer_frames), "--stepwise answers with one frame. Omit --answer-frames.")
        is_pose = len(self.reset_pose) in (0, 6) and all(abs(angle) <= math.pi for angle in self.reset_pose)
        require(is_pose, "--reset-pose must be six joint angles in radians, within ±π, for both of ALOHA's arms.")


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
