"""The request bodies of OpenAI's API. A parameter that is not implemented is refused, not ignored."""

from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from tokenloom.serve.guard import Refusal

Stop = Annotated[str, Field(min_length=1, max_length=256)]

# Each unsupported parameter, with the values that mean "off". Clients send those by default, so they are accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "echo"), (0,)),
    **dict.fromkeys(("logit_bias", "tools", "functions", "suffix"), ({}, [], "")),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=128)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class CompletionBody(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=128)]


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=0)


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B], limit: int) -> B:
    raw, too_large = bytearray(), Refusal(413, f"The request is larger than the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for piece in request.stream():
            raw += piece
            if len(raw) > limit:
                raise too_large
        body = kind.model_validate_json(raw)
    except ClientDisconnect:
        raise Refusal(400, "The request is cut short.") from None
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else None
        raise Refusal(400, f"{name or 'The body'}: {first['msg']}.", name) from None
    for name, value in (body.model_extra or {}).items():
        if value is not None and value not in _UNSUPPORTED.get(name, (value,)):
            raise Refusal(400, f"{name} is not supported by this server.", name, "unsupported_parameter")
    return body
