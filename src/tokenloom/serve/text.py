"""OpenAI's routes for a text model."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from tokenloom.inference.text.batcher import Generation
from tokenloom.inference.text.generator import Options, TextGenerator
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.engine import Engine, Submission
from tokenloom.serve.guard import Refusal
from tokenloom.serve.requests import Body, ChatBody, CompletionBody, read_body
from tokenloom.text.tokenizer import encode_prompt

_LONGEST_TOKEN = 32  # A prompt with more characters than this for each allowed token is refused untokenized.
_USUAL_COMPLETION = 16  # OpenAI's default.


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
        reply = _Reply(name, chat, submission, sum(map(len, prompts)), asyncio.create_task(_watch(request, submission)))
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
        max_tokens = _given(body.max_tokens, min(_USUAL_COMPLETION, config.max_new_tokens))
        return await answer(request, body, prompts, max_tokens)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody, config.max_body_bytes)
        check_length(sum(len(str(message.get("content"))) for message in body.messages) / _LONGEST_TOKEN, "messages")
        max_tokens = _given(body.max_completion_tokens, body.max_tokens, config.max_new_tokens)
        return await answer(request, body, [generator.chat_prompt(body.messages)], max_tokens)

    return router


def _given(*values: int | None) -> int:
    return next(value for value in values if value is not None)


async def _watch(request: Request, submission: Submission) -> None:
    """Free a client's places when it leaves. The server also says so when the answer is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    submission.cancel()


class _Reply:
    def __init__(
        self, model: str, chat: bool, submission: Submission, prompt_tokens: int, watcher: asyncio.Task[None]
    ) -> None:
        self._chat, self._submission, self._prompt_tokens, self._watcher = chat, submission, prompt_tokens, watcher
        self._introduced: set[int] = set()
        prefix = "chatcmpl" if chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    async def whole(self) -> dict[str, Any]:
        generations = self._submission.generations
        texts = [""] * len(generations)
        try:
            async for index, text, _ in self._submission.updates():
                texts[index] += text
        finally:
            self._close()
        choices = [
            self._choice(i, "message", text, generation.finish_reason)
            for i, (generation, text) in enumerate(zip(generations, texts, strict=True))
        ]
        return self._object("chat.completion", choices) | {"usage": self._usage(generations)}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        def event(value: Any) -> str:
            return f"data: {json.dumps(value)}\n\n"

        try:
            async for index, text, finish_reason in self._submission.updates():
                yield event(self._object("chat.completion.chunk", [self._choice(index, "delta", text, finish_reason)]))
            if with_usage:
                yield event(
                    self._object("chat.completion.chunk", []) | {"usage": self._usage(self._submission.generations)}
                )
        except Refusal as refusal:
            yield event(refusal.body)
        finally:
            self._close()
        yield "data: [DONE]\n\n"

    def _close(self) -> None:
        self._submission.cancel()
        self._watcher.cancel()

    def _object(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, index: int, key: str, text: str, finish_reason: str | None) -> dict[str, Any]:
        role = {} if index in self._introduced else {"role": "assistant"}  # Clients join deltas, the role included.
        self._introduced.add(index)
        content = {key: role | {"content": text}} if self._chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self, generations: Sequence[Generation]) -> dict[str, int]:
        read, written = self._prompt_tokens, sum(generation.new_tokens for generation in generations)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
