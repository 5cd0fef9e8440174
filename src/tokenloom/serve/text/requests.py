"""The request bodies of OpenAI's API. Each field is used, or refused, or named in a warning."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi import Request
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from tokenloom.inference.text.generator import Options
from tokenloom.serve.guard import Refusal

_MAX_TOP_LOGPROBS = 20
_MAX_PROMPTS = 128
_EMPTY_IS_OFF = BeforeValidator(lambda value: value or None)

_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]  # The keys of a JSON object are texts.
_Biases = Annotated[dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]
_Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]

# These parameters change the answer, so a route that lacks one refuses it. Beside each are the values that mean "off".
# Clients send those by default, so they are accepted.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_logprobs", "echo"), (0,)),
    **dict.fromkeys(("tools", "functions", "suffix", "chat_template_kwargs"), ({}, [], "")),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    """A list of token ids is one prompt."""
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _as_list(value)


def _as_count(value: Any) -> Any:
    """Some clients send a completion the boolean of a chat."""
    return (0 if value else None) if isinstance(value, bool) else value


class _Open(BaseModel):
    """An object whose unknown fields are kept, so that they can be reported."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    def unknown_fields(self) -> Iterator[str]:
        for name, value in self:
            if isinstance(value, _Open):
                yield from (f"{name}.{inner}" for inner in value.unknown_fields())
            elif value is not None and name not in type(self).model_fields and name not in _OFF:
                yield name


class StreamOptions(_Open):
    include_usage: bool | None = None


class Body(_Open):
    prompt_field: ClassVar[str]

    model: Any = None  # The server has one model, and takes any name for it.
    user: Any = None  # It goes into the log line.
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # Both 0 and -1 turn it off.
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[_Biases | None, _EMPTY_IS_OFF] = None
    n: int | None = Field(None, ge=1, le=128)
    stop: Annotated[_Stops | None, BeforeValidator(_as_list)] = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def options(self, max_tokens: int) -> Options:
        return Options(
            max_tokens=max_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_k=self.top_k if self.top_k and self.top_k > 0 else None,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty or 1.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            stop=self.stop or (),
            seed=self.seed,
        )


class CompletionBody(Body):
    prompt_field = "prompt"

    prompt: Annotated[list[Any], Field(min_length=1, max_length=_MAX_PROMPTS), BeforeValidator(_as_prompts)]
    logprobs: Annotated[Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)] | None, BeforeValidator(_as_count)] = None
    echo: bool | None = Field(None, strict=False)


class _FunctionName(_Open):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")


class NamedTool(_Open):
    type: Literal["function"] = "function"
    function: _FunctionName


class ChatBody(Body):
    prompt_field = "messages"

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool | None = Field(None, strict=False)
    top_logprobs: int | None = Field(None, ge=0, le=_MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Annotated[list[dict[str, Any]] | None, _EMPTY_IS_OFF] = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B], limit: int) -> B:
    raw = bytearray()
    too_large = Refusal(413, f"The request is larger than the limit of {limit:,} bytes (--max-body-bytes).")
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
        if value is not None and value not in _OFF.get(name, (value,)):
            raise Refusal(400, f"{name} is not supported by {request.url.path}.", name, "unsupported_parameter")
    return body
