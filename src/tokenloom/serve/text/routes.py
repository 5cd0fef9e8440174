"""The OpenAI-compatible routes of a text model: models, completions and chat completions."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from tokenloom.inference.text.batcher import Generation
from tokenloom.inference.text.generator import TextGenerator
from tokenloom.serve.config import ServeConfig
from tokenloom.serve.guard import Refusal
from tokenloom.serve.text.choices import ChatChoice, Choice, CompletionChoice
from tokenloom.serve.text.engine import Engine
from tokenloom.serve.text.replies import Reply
from tokenloom.serve.text.requests import Body, ChatBody, CompletionBody, read_body
from tokenloom.serve.text.tools import offered_tools
from tokenloom.text.tokenizer import encode_prompt

log = logging.getLogger(__name__)

_LONGEST_TOKEN = 32  # A prompt with more characters than this for each allowed token is refused untokenized.
_DEFAULT_MAX_TOKENS = 16  # OpenAI's default.
_MAX_NAMED_FIELDS = 20

Warn = Callable[[str], None]


def text_routes(generator: TextGenerator, name: str, engine: Engine, config: ServeConfig) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tokenloom"}

    async def answer(request: Request, body: Body, plan: Callable[..., Sequence[Choice]]) -> Response:
        warnings: list[str] = []
        if unknown := [f"{field!r:.60}" for field in body.unknown_fields()]:
            warnings.append(
                f"{len(unknown):,} unknown field(s) are not used: {', '.join(unknown[:_MAX_NAMED_FIELDS])}."
            )
        # Tokenizing takes a thread, so that the event loop goes on answering other clients.
        choices = await asyncio.to_thread(plan, generator, body, config, warnings.append)
        lengths = [len(choice.generation.prompt) for choice in choices[:: body.n or 1]]
        if truncation := generator.truncation(lengths):
            warnings.append(truncation)
        for warning in warnings:
            log.warning(warning)
        submission = engine.submit([choice.generation for choice in choices], bool(body.stream))
        return await Reply(request, body, name, submission, choices, sum(lengths), warnings).respond()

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
        return await answer(request, await read_body(request, CompletionBody, config.max_body_bytes), _plan_completion)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, await read_body(request, ChatBody, config.max_body_bytes), _plan_chat)

    return router


def _plan_completion(generator: TextGenerator, body: CompletionBody, config: ServeConfig, warn: Warn) -> list[Choice]:
    max_tokens = _first_given(body.max_tokens, min(_DEFAULT_MAX_TOKENS, config.max_new_tokens))
    _check_size(body, len(body.prompt), max_tokens, config)
    prompts = [_prompt_ids(generator, body, prompt, config) for prompt in body.prompt]
    generations = generator.generations(_repeated(prompts, body), **body.options(max_tokens))
    _score(generations, body.logprobs, bool(body.echo))
    texts: list[str | None] = [None] * len(prompts)
    if body.echo:
        texts = [each if isinstance(each, str) else generator.tokenizer.decode(each) for each in body.prompt]
    pairs = zip(generations, _repeated(texts, body), strict=True)
    return [CompletionChoice(generation, generator.tokenizer, echo) for generation, echo in pairs]


def _plan_chat(generator: TextGenerator, body: ChatBody, config: ServeConfig, warn: Warn) -> list[Choice]:
    max_tokens = _first_given(body.max_completion_tokens, body.max_tokens, config.max_new_tokens)
    _check_size(body, 1, max_tokens, config)
    _check_length(body, len(str([body.messages, body.tools, body.chat_template_kwargs])) / _LONGEST_TOKEN, config)
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    tools = offered_tools(body, generator.chat_format, warn)
    definitions, beginning = (tools.definitions, tools.beginning) if tools else (None, "")
    prompt = generator.chat_prompt(body.messages, definitions, body.chat_template_kwargs, beginning, warn)
    _check_length(body, len(prompt), config)
    generations = generator.replies(_repeated([prompt], body), **body.options(max_tokens))
    _score(generations, (body.top_logprobs or 0) if body.logprobs else None, with_prompt=False)
    return [ChatChoice(generation, generator.tokenizer, tools) for generation in generations]


def _prompt_ids(generator: TextGenerator, body: Body, prompt: Any, config: ServeConfig) -> list[int]:
    """Token ids are read as they are, with no BOS token before them."""
    if isinstance(prompt, str):
        _check_length(body, len(prompt) / _LONGEST_TOKEN, config)
        prompt = encode_prompt(generator.tokenizer, prompt)
    elif prompt == []:
        raise Refusal(400, "A prompt is an empty list of token ids. It needs at least one.", "prompt")
    elif not (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        raise Refusal(400, "prompt must be a text or a list of token ids, or a list of either.", "prompt")
    _check_length(body, len(prompt), config)
    generator.check_ids(prompt, "The prompt")
    return prompt


def _score(generations: list[Generation], top_logprobs: int | None, with_prompt: bool) -> None:
    for generation in generations:
        generation.top_logprobs = top_logprobs
        generation.scores_prompt = with_prompt and top_logprobs is not None


def _check_length(body: Body, tokens: float, config: ServeConfig) -> None:
    if tokens > config.max_prompt_tokens:
        message = f"The prompt is longer than the limit of {config.max_prompt_tokens:,} tokens (--max-prompt-tokens)."
        raise Refusal(400, message, body.prompt_field, "context_length_exceeded")


def _check_size(body: Body, prompts: int, max_tokens: int, config: ServeConfig) -> None:
    if max_tokens > config.max_new_tokens:
        raise Refusal(400, f"max_tokens may be at most {config.max_new_tokens:,} (--max-new-tokens).", "max_tokens")
    if prompts * (body.n or 1) > (most := config.max_batch + config.max_queue):
        raise Refusal(400, f"A request may ask for at most {most} texts (--max-batch and --max-queue together).", "n")


def _repeated(items: list[Any], body: Body) -> list[Any]:
    return [item for item in items for _ in range(body.n or 1)]


def _first_given(*values: int | None) -> int:
    return next(value for value in values if value is not None)
