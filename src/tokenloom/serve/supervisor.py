"""ASGI middleware that logs a line for each HTTP request, and answers the requests that a shutdown cuts off."""

import asyncio
import json
import logging
import time
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.serve.guard import Refusal

log = logging.getLogger(__name__)

LOG_DETAILS = "tokenloom.log_details"
"""The key in a request's scope of a list, to which a route may add texts for the log line."""


def server_sent_event(value: Any) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


class Supervisor:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began = time.monotonic()
        start: dict[str, Any] = {}  # The first message of the response, once that is sent.
        details: list[str] = scope.setdefault(LOG_DETAILS, [])

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            elif start["status"] >= 400 and (body := message.get("body")):
                details.append(body[:300].decode(errors="replace"))
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except asyncio.CancelledError:  # uvicorn cancels what is still running when its time to shut down is over.
            refusal = Refusal(503, "The server is shutting down.")
            if not start:
                await refusal.response()(scope, receive, send_and_note)
            elif Headers(raw=start["headers"]).get("content-type", "").startswith("text/event-stream"):
                details.append("cut off by the shutdown")
                await send({"type": "http.response.body", "body": server_sent_event(refusal.body)})
        finally:
            client = scope["client"][0] if scope.get("client") else "-"
            request = f"{client} {scope['method']} {quote(scope['path']):.200} {start.get('status', '-')}"
            log.info("%s", ", ".join([f"{request} in {time.monotonic() - began:.3f} s", *details]))
