"""Access control: the API key, and on a loopback address the Host and Origin checks that keep web pages out."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.serve.config import ServeConfig, is_loopback

HEALTH = ("/health", "/healthz")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(Exception):
    """An HTTP error response, in the format of OpenAI's API."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        message = message.encode(errors="replace").decode()[:1000]  # It may quote whatever was sent.
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)


class Guard:
    """ASGI middleware that refuses a request before any route sees it."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._key = config.api_key
        self._local = is_loopback(config.host)
        self._origins = config.origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (refusal := self._refusal(Headers(scope=scope), scope["path"])):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await refusal.response()(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host = _host(f"//{headers.get('host', '')}")
        # openpi's client calls this machine 0.0.0.0 by default. DNS rebinding needs a name, so that is safe.
        if self._local and not (is_loopback(host) or host == "0.0.0.0"):
            return Refusal(403, "The Host header must name this machine, such as localhost.")
        origin = headers.get("origin")
        is_allowed = origin is None or is_loopback(_host(origin)) or not self._origins.isdisjoint((origin, "*"))
        if self._local and not is_allowed:
            return Refusal(403, "Pages from other origins may not use this server. --allowed-origins admits some.")
        given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")  # Bearer KEY, or Api-Key KEY.
        if self._key and path not in HEALTH and not secrets.compare_digest(given, self._key.encode()):
            return Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")
        return None


def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
