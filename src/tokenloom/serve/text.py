"""OpenAI's routes for a text model."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tokenloom.inference.text.batcher import Job
from tokenloom.inference.text.model import Options, TextModel
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.engine import Engine, Order
from tokenloom.serve.guard import Refusal
from tokenloom.serve.requests import Body, ChatBody, CompletionBody, read_body
from tokenloom.text.tokenizer import encode_prompt

_LONGEST_TOKEN = 32  # Characters, on average at most. A prompt past that is refused without being tokenized.
_USUAL_COMPLETION = 16  # OpenAI's default.


def text_routes(model: TextModel, name: str, engine: Engine, config: ServeConfig) -> APIRouter:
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
        jobs = model._replies(repeated, **options) if chat else model._jobs(repeated, **options)
        order = engine.submit(jobs, bool(body.stream))
        reply = _Reply(name, chat, order, sum(map(len, prompts)), asyncio.create_task(_watch(request, order)))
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
        prompts = [encode_prompt(model.tokenizer, text) for text in texts]
        max_tokens = _given(body.max_tokens, min(_USUAL_COMPLETION, config.max_new_tokens))
        return await answer(request, body, prompts, max_tokens)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody, config.max_body_bytes)
        check_length(sum(len(str(message.get("content"))) for message in body.messages) / _LONGEST_TOKEN, "messages")
        max_tokens = _given(body.max_completion_tokens, body.max_tokens, config.max_new_tokens)
        return await answer(request, body, [model._chat_prompt(body.messages)], max_tokens)

    return router


def _given(*values: int | None) -> int:
    return next(value for value in values if value is not None)


async def _watch(request: Request, order: Order) -> None:
    """Free a client's places when it leaves. The server also says so when the answer is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    order.cancel()


class _Reply:
    def __init__(self, model: str, chat: bool, order: Order, prompt_tokens: int, watcher: asyncio.Task[None]) -> None:
        self._chat, self._order, self._prompt_tokens, self._watcher = chat, order, prompt_tokens, watcher
        self._introduced: set[int] = set()
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        jobs = self._order.jobs
        texts = [""] * len(jobs)
        try:
            async for index, text, _ in self._order.updates():
                texts[index] += text
        finally:
            self._close()
        choices = [
            self._choice(i, "message", text, job.ending) for i, (job, text) in enumerate(zip(jobs, texts, strict=True))
        ]
        return self._object("chat.completion", choices) | {"usage": self._usage(jobs)}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        def event(value: Any) -> str:
            return f"data: {json.dumps(value)}\n\n"

        try:
            async for index, text, ending in self._order.updates():
                yield event(self._object("chat.completion.chunk", [self._choice(index, "delta", text, ending)]))
            if with_usage:
                yield event(self._object("chat.completion.chunk", []) | {"usage": self._usage(self._order.jobs)})
        except Refusal as refusal:
            yield event(refusal.body)
        finally:
            self._close()
        yield "data: [DONE]\n\n"

    def _close(self) -> None:
        self._order.cancel()
        self._watcher.cancel()

    def _object(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, index: int, key: str, text: str, ending: str | None) -> dict[str, Any]:
        role = {} if index in self._introduced else {"role": "assistant"}  # Clients join deltas, the role included.
        self._introduced.add(index)
        content = {key: role | {"content": text}} if self._chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": ending}

    def _usage(self, jobs: Sequence[Job]) -> dict[str, int]:
        read, written = self._prompt_tokens, sum(job.written for job in jobs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
