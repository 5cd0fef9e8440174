"""tokenloom serve MODEL"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from tokenloom.cli.parsing import parse
from tokenloom.core.errors import import_extra, require
from tokenloom.serve.config import ServeConfig, is_loopback


@dataclass(frozen=True, kw_only=True)
class Arguments(ServeConfig):
    """Serve a text model by OpenAI's API, or a policy by openpi's WebSocket protocol."""

    model: tyro.conf.Positional[str]
    """A run folder, a checkpoint, or its model/ folder; or a Hugging Face name or folder."""
    name: str | None = None
    """What clients are told that the model is called. Default: the last part of its path."""
    rule: str | None = None
    """Which checkpoint of a run: latest, best, step:N, epoch:N. Default: its checkpoint.deploy."""
    device: str | None = None
    """Default: cuda where there is one."""
    int8: bool = False
    """Round the weights to 8 bits, which decodes large models more quickly on a CPU."""


def run(arguments: Sequence[str]) -> None:
    given = parse(Arguments, "serve", arguments)
    given = replace(given, api_key=given.api_key or os.environ.get("TOKENLOOM_API_KEY"))
    require(
        given.api_key or is_loopback(given.host),
        f"Other machines can reach {given.host!r}, so it needs a key. Set TOKENLOOM_API_KEY, or give --api-key.",
    )
    for module in ("fastapi", "uvicorn", "websockets", "msgpack"):
        import_extra(module, "serve", "Serving")
    from tokenloom.tasks.trained.load import load
    from tokenloom.serve import server

    model = load(given.model, rule=given.rule, device=given.device, int8=given.int8)
    server.run(model, given.name or Path(given.model).absolute().name, given)
