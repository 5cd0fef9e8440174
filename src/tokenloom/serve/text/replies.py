"""The response to one request for text, as a single JSON object or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tokenloom.serve.guard import Refusal
from tokenloom.serve.supervisor import LOG_DETAILS, server_sent_event
from tokenloom.serve.text.choices import Choice
from tokenloom.serve.text.engine import Submission, Update
from tokenloom.serve.text.requests import Body, ChatBody


class Reply:
    def __init__(
        self,
        request: Request,
        body: Body,
        model: str,
        submission: Submission,
        choices: Sequence[Choice],
        prompt_tokens: int,
        warnings: list[str],
    ) -> None:
        self._request = request
        self._body = body
        self._submission = submission
        self._choices = choices
        self._prompt_tokens = prompt_tokens
        self._warnings = {"warnings": warnings} if warnings else {}
        self._watcher = asyncio.create_task(self._cancel_on_disconnect())
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
        self._head["model"] = model

    async def respond(self) -> Response:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self._events(), media_type="text/event-stream", headers=headers)
        whole: dict[int, Update] = {}
        try:
            async for update in self._submission.updates():
                whole[update.position] = update.after(whole.get(update.position))
        finally:
            self._close()
        return await asyncio.to_thread(self._whole, whole)  # Spelling the log-probabilities of many tokens takes time.

    def _whole(self, updates: dict[int, Update]) -> Response:
        choices = [choice.entry(updates[index], streaming=False) for index, choice in enumerate(self._choices)]
        return JSONResponse(self._head | {"choices": choices, "usage": self._usage()} | self._warnings)

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            async for update in self._submission.updates():
                entry = self._choices[update.position].entry(update, streaming=True)
                yield server_sent_event(self._head | {"choices": [entry]} | self._warnings)
                self._warnings = {}
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield server_sent_event(self._head | {"choices": [], "usage": self._usage()})
        except Refusal as refusal:
            yield server_sent_event(refusal.body)
        finally:
            self._close()
        yield b"data: [DONE]\n\n"

    async def _cancel_on_disconnect(self) -> None:
        """Free a client's rows in the batch when it leaves. ASGI also reports a disconnect after a full response."""
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._submission.cancel()

    def _close(self) -> None:
        self._submission.cancel()
        self._watcher.cancel()
        details = "{prompt_tokens:,} prompt and {completion_tokens:,} new tokens".format(**self._usage())
        self._request.scope[LOG_DETAILS].append(
            details + (f", user {self._body.user!r:.60}" if self._body.user else "")
        )

    def _usage(self) -> dict[str, Any]:
        prompt = self._prompt_tokens
        new = sum(len(generation.ids) for generation in self._submission.generations)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
