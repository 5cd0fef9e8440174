"""The OpenAI-compatible routes of a text model: models, completions and chat completions."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tokenloom.inference.text.generator import Options, TextGenerator
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.engine import Engine, Submission
from tokenloom.serve.guard import Refusal
from tokenloom.serve.requests import Body, ChatBody, CompletionBody, read_body
from tokenloom.text.tokenizer import encode_prompt

_LONGEST_TOKEN = 32  # A prompt with more characters than this for each allowed token is refused untokenized.
_DEFAULT_MAX_TOKENS = 16  # OpenAI's default.


def text_routes(generator: TextGenerator, name: str, engine: Engine, config: ServeConfig) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tokenloom"}

    def check_length(size: float, param: str) -> None:
        if size > config.max_prompt_tokens:
            message = f"The prompt is longer than the limit of {config.max_prompt_tokens:,} tokens."
            raise Refusal(400, message, param, "context_length_exceeded")

    async def answer(request: Request, body: Body, prompts: list[list[int]], max_tokens: int) -> Response:
        chat = isinstance(body, ChatBody)
        check_length(max(map(len, prompts)), "messages" if chat else "prompt")
        if max_tokens > config.max_new_tokens:
            raise Refusal(400, f"max_tokens may be at most {config.max_new_tokens:,}.", "max_tokens")
        if len(prompts) * (body.n or 1) > config.max_batch + config.max_queue:
            raise Refusal(400, f"A request may ask for at most {config.max_batch + config.max_queue} texts.", "n")
        temperature = 1.0 if body.temperature is None else body.temperature
        options = Options(max_tokens=max_tokens, temperature=temperature, top_k=body.top_k, top_p=body.top_p)
        options.update({"stop": body.stop or (), "seed": body.seed})
        repeated = [ids for ids in prompts for _ in range(body.n or 1)]
        generations = generator.replies(repeated, **options) if chat else generator.generations(repeated, **options)
        submission = engine.submit(generations, bool(body.stream))
        reply = _Reply(request, name, chat, submission, sum(map(len, prompts)))
        if body.stream:
            events = reply.events(bool(body.stream_options and body.stream_options.include_usage))
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        return JSONResponse(await reply.whole())

    @router.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise Refusal(404, f"This server has only the model {name}.", "model", "model_not_found")
        return JSONResponse(card)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody, config.max_body_bytes)
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        check_length(max(map(len, texts)) / _LONGEST_TOKEN, "prompt")
        prompts = [encode_prompt(generator.tokenizer, text) for text in texts]
        max_tokens = _first_given(body.max_tokens, min(_DEFAULT_MAX_TOKENS, config.max_new_tokens))
        return await answer(request, body, prompts, max_tokens)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody, config.max_body_bytes)
        check_length(sum(len(str(message.get("content"))) for message in body.messages) / _LONGEST_TOKEN, "messages")
        max_tokens = _first_given(body.max_completion_tokens, body.max_tokens, config.max_new_tokens)
        return await answer(request, body, [generator.chat_prompt(body.messages)], max_tokens)

    return router


def _first_given(*values: int | None) -> int:
    return next(value for value in values if value is not None)


class _Reply:
    """The response to one request, as a single JSON object or as server-sent events."""

    def __init__(self, request: Request, model: str, chat: bool, submission: Submission, prompt_tokens: int) -> None:
        self._chat, self._submission, self._prompt_tokens = chat, submission, prompt_tokens
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(request))
        self._role_sent: set[int] = set()
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        choices, texts = {}, [""] * len(self._submission.generations)
        try:
            async for index, text, finish_reason in self._submission.updates():
                texts[index] += text
                if finish_reason:
                    choices[index] = self._choice(index, "message", texts[index], finish_reason)
        finally:
            self._close()
        return self._object("chat.completion", [choices[index] for index in sorted(choices)]) | self._usage()

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        def event(value: Any) -> str:
            return f"data: {json.dumps(value)}\n\n"

        try:
            async for index, text, finish_reason in self._submission.updates():
                yield event(self._object("chat.completion.chunk", [self._choice(index, "delta", text, finish_reason)]))
            if with_usage:
                yield event(self._object("chat.completion.chunk", []) | self._usage())
        except Refusal as refusal:
            yield event(refusal.body)
        finally:
            self._close()
        yield "data: [DONE]\n\n"

    async def _cancel_on_disconnect(self, request: Request) -> None:
        """Free a client's rows in the batch when it leaves. ASGI also reports a disconnect after a full response."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._submission.cancel()

    def _close(self) -> None:
        self._submission.cancel()
        self._watcher.cancel()

    def _object(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, index: int, key: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        role = {} if index in self._role_sent else {"role": "assistant"}  # Clients concatenate deltas, the role too.
        self._role_sent.add(index)
        content = {key: role | {"content": text}} if self._chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> dict[str, Any]:
        prompt, new = self._prompt_tokens, sum(generation.new_tokens for generation in self._submission.generations)
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}}
