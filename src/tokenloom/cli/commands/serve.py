"""tokenloom serve MODEL"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import tyro

from tokenloom.cli.policy_flags import PolicyFlags, load_options
from tokenloom.cli.shared import InferenceFlags
from tokenloom.core.errors import import_extra, require
from tokenloom.serve.config import ServeConfig, is_loopback


@dataclass(frozen=True, kw_only=True)
class Arguments(PolicyFlags, ServeConfig, InferenceFlags):
    """Serve a text model over an OpenAI-compatible API, or a policy over openpi's WebSocket protocol."""

    name: str | None = None
    """The model name that the server reports to its clients. Default: the last part of the model's path."""
    execute: Annotated[int | None, tyro.conf.arg(aliases=["--policy.execute"])] = None
    """The frames that a policy's client executes of each answer, which then has just so many. Default: the policy's."""


def run(arguments: Arguments) -> None:
    arguments = replace(arguments, api_key=arguments.api_key or os.environ.get("TOKENLOOM_API_KEY"))
    require(
        arguments.api_key or is_loopback(arguments.host),
        f"Other machines can reach {arguments.host!r}, so it needs a key. Set TOKENLOOM_API_KEY, or give --api-key.",
    )
    for module in ("fastapi", "uvicorn", "websockets", "msgpack"):
        import_extra(module, "serve", "Serving")
    from tokenloom.serve import server
    from tokenloom.tasks.trained.load import load

    model = load(
        arguments.model,
        rule=arguments.rule,
        device=arguments.device,
        int8=arguments.int8,
        dtype=arguments.dtype,
        **load_options(arguments),
    )
    if arguments.cameras or arguments.corrected_images:
        from tokenloom.serve.clients import without_automatic_turn  # Text models start faster without it.

        arguments = without_automatic_turn(model, arguments)
    server.run(model, arguments.name or Path(arguments.model).absolute().name, arguments)
