"""Settings of the server."""

import ipaddress
from dataclasses import dataclass

from tokenloom.core.errors import require, require_integer


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback one needs an API key."""
    port: int = 8000
    """0 picks a free one."""
    api_key: str | None = None
    """The key that clients must send. Default: the variable TOKENLOOM_API_KEY, which other users cannot see."""
    max_body_bytes: int = 8_000_000
    """The largest request or message."""
    max_prompt_tokens: int = 4096
    """The longest prompt."""
    max_new_tokens: int = 1024
    """The most tokens that a request may ask for."""
    max_batch: int = 16
    """Texts that are decoded at once."""
    max_queue: int = 64
    """Texts that may wait beyond those; for a policy, the most connections."""
    execute: int | None = None
    """Policy: the frames in each answer, which the client is taken to execute. Default: the policy's own."""
    stepwise: bool = False
    """Policy: answer each observation with one action, as `Policy.act` does, so that it sees every frame."""

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_prompt_tokens", "max_new_tokens", "max_batch", "max_queue"):
            require_integer(f"--{name.replace('_', '-')}", getattr(self, name))
        require(0 <= self.port < 1 << 16, f"--port must be between 0 and 65535, not {self.port}.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
