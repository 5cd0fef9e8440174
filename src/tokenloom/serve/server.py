"""The inference server: a model's routes behind the access guard, served until a stop signal."""

import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tokenloom.core.errors import InputError
from tokenloom.inference.text.model import TextModel, generator_of
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.guard import HEALTH, Guard, Refusal
from tokenloom.serve.supervisor import Supervisor
from tokenloom.serve.text.engine import Engine
from tokenloom.serve.text.routes import text_routes

log = logging.getLogger(__name__)

_SMALL_MODEL = 4_000_000  # A text model with fewer parameters decodes on one thread.
_GRACE_SECONDS = 10  # At shutdown, responses in progress have this long to finish.
_PONG_SECONDS = 300  # A client answers no pings while a simulator that it loads holds Python's interpreter lock.


def build_server(model: object, name: str, config: ServeConfig) -> uvicorn.Server:
    if unused := config.unused_flags(isinstance(model, TextModel)):
        log.warning("These flags are for another kind of model, and have no effect: %s.", ", ".join(unused))
    engine = Engine(generator_of(model), config) if isinstance(model, TextModel) else None

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if engine:
            engine.stop()

    async def health() -> Response:
        return JSONResponse({"status": "ok"} | ({"texts": engine.load} if engine else {}))

    image_bytes = 0
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    if engine and isinstance(model, TextModel):
        # Warm up, so that no client waits for compilation. The least likely token is rarely EOS, so a step is decoded.
        model.generate(max_tokens=2, sampler=lambda logits, _: int(logits.argmin()))
        app.include_router(text_routes(generator_of(model), name, engine, config))
    else:
        from tokenloom.serve.policy import most_image_bytes, policy_routes  # The action codec is slow to load.

        app.include_router(policy_routes(model, name, config))  # type: ignore[arg-type]
        image_bytes = most_image_bytes(model)  # type: ignore[arg-type]
    for path in HEALTH:
        app.get(path)(health)
    for kind in (Refusal, InputError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    settings = uvicorn.Config(
        Supervisor(_with_cors(Guard(app, config), config)),
        log_level="warning",
        ws_max_size=config.max_body_bytes + image_bytes,
        ws_ping_timeout=_PONG_SECONDS,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return uvicorn.Server(settings)


def _with_cors(app: ASGIApp, config: ServeConfig) -> ASGIApp:
    """It stands before the guard, since a browser's preflight request carries no key."""
    if "*" in config.origins and not config.api_key:
        log.warning("With --allowed-origins '*' and no key, any web page that you open can use this server.")
    if not config.origins:
        return app
    return CORSMiddleware(app, sorted(config.origins), allow_methods=["GET", "POST"], allow_headers=["*"])


def listen(config: ServeConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {config.host}, port {config.port}: {error}. Change --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm would delay responses by 40 ms.
    return listener


def run(model: object, name: str, config: ServeConfig) -> None:
    if not isinstance(model, TextModel) or sum(p.numel() for p in model.model.parameters()) < _SMALL_MODEL:
        torch.set_num_threads(1)  # More threads would busy-wait on the cores that the event loop needs.
    with listen(config) as listener:
        server = build_server(model, name, config)
        host = f"[{config.host}]" if ":" in config.host else config.host
        address = f"{host}:{listener.getsockname()[1]}"
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has shut down.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        url = f"http://{address}/v1" if isinstance(model, TextModel) else f"ws://{address}"
        log.info("Serving %s at %s", name, url)
        server.run([listener])


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}.")
    elif isinstance(error, InputError):
        error = Refusal(400, str(error))
    return (error if isinstance(error, Refusal) else Refusal(500, "The server failed. Its log says why.")).response()
