"""The bodies of requests. A field that is not here is refused by name, and a null counts as absent."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from quantkit.serve.refusals import RequestError

_Body = TypeVar("_Body", bound=BaseModel)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def _object(value: Any) -> Any:
    return _decoded(value.encode() or b"{}") if isinstance(value, str) else value


def _decoded(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        limit = "it is nested more than 200 levels deep"  # the parser's own limit
        raise ValueError(str(error).replace("recursion limit exceeded", limit)) from None


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class _Open(_Strict):
    """Clients send our replies back with fields of their own, and templates may read any."""

    model_config = ConfigDict(extra="allow")


class CalledFunction(_Open):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_object)] = {}


class Call(_Open):
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[Call] = []


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    body: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    body: dict[str, Any] | None = Field(None, alias="schema")  # llama-server's shorter form


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Completing(_Strict):
    """Sampling sets the ranges of its fields, and their defaults."""

    model: str = ""
    user: str = ""
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int = Field(-1, ge=-1, validation_alias=AliasChoices("max_tokens", "n_predict"))
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        BeforeValidator(_listed),
        Field(max_length=32),
    ] = []
    seed: int = -1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""
    response_format: ResponseFormat = ResponseFormat(type="text", schema=None)


class TextBody(Completing):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts), Field(min_length=1)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ChatBody(Completing):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]
    # Like `user`, these only label a request.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""


class TokenizeBody(_Strict):
    model: str = ""
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(_Strict):
    model: str = ""
    tokens: list[int]


def parse(kind: type[_Body], data: bytes) -> _Body:
    try:
        given = _decoded(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not JSON: {error}. Send a JSON object in UTF-8.") from None
    if not isinstance(given, dict):
        raise RequestError("The body is not a JSON object. Send one, with the request's fields.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
    where = _path(fault["loc"], given, fault["type"] == "missing")
    if fault["type"] == "extra_forbidden":
        raise RequestError(
            f"The field {where} is not supported. Leave it out.", where, code="unknown_parameter"
        )
    raise RequestError(f"{where}: {fault['msg']}.", where, code="invalid_value")


def _path(steps: tuple[int | str, ...], value: Any, is_missing: bool) -> str:
    """Such as `messages[0].role`, without the names that pydantic gives the branches of a union."""
    path = ""
    for number, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (is_missing and number == len(steps))):
            path, value = f"{path}.{str(step)[:80]}", value.get(step)
    return path.removeprefix(".")
