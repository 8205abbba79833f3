"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from quantkit.serve.bodies import ChatBody
from quantkit.serve.dialects.dialect import BlockShape, Dialect, Work, single
from quantkit.serve.dialects.openai import counting
from quantkit.serve.messages import Image
from quantkit.serve.parts import Part, Piece
from quantkit.serve.reading import Json, Lenient, Open, arguments_of, read
from quantkit.serve.refusals import RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# Claude Code sends it as a first system block, with a new hash each time: no prefix would ever be reused.
_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # some clients drop a thinking block that has none


def _error(error: RequestError) -> Json:
    kind = "api_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    # Agents shorten their history when they read these words.
    cue = "prompt is too long. " * (error.code == "context_length_exceeded")
    return {"type": "error", "error": {"type": kind, "message": cue + error.message}}


def _blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Text(Lenient):
    type: Literal["text"]
    text: str

    @property
    def part(self) -> str:
        return self.text


class _Picture(Open):
    data: Image

    @classmethod
    def spelled_out(cls, given: Json) -> Json:
        return {"data": given.get("url")} | given


class _Image(Lenient):
    type: Literal["image"]
    source: _Picture

    @property
    def part(self) -> bytes:
        return self.source.data


class _PlainText(Open):
    type: Literal["text"]
    data: str


class _Document(Lenient):
    type: Literal["document"]
    source: _PlainText
    title: str = ""
    context: str = ""

    @property
    def part(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class _Reference(Lenient):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def part(self) -> str:
        return self.tool_name


class _Thinking(Open):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Hosted(Open):
    """In a conversation that began with Anthropic. What was found is in the text that follows."""

    type: Literal["server_tool_use", "web_search_tool_result", "web_fetch_tool_result"]


class _Use(Lenient):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Json = {}


_Shown = _Text | _Image | _Document | _Reference


class _Result(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: Annotated[list[Annotated[_Shown, Field(discriminator="type")]], BeforeValidator(_blocks)] = []
    is_error: bool = False

    @property
    def message(self) -> Json:
        content = [*["Error:"] * self.is_error, *(block.part for block in self.content)]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class _Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Shown | _Thinking | _Use | _Result | _Hosted, Field(discriminator="type")]],
        BeforeValidator(_blocks),
    ] = []


def _messages(turns: Sequence[_Turn]) -> Iterable[Json]:
    """Turns of one role in a row count as one."""
    for role, run in groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        results = [block.message for block in blocks if isinstance(block, _Result)]
        content = [block.part for block in blocks if isinstance(block, _Shown)]
        uses = [block for block in blocks if isinstance(block, _Use)]
        yield from results
        if content or not results:
            yield {
                "role": role,
                "content": content,
                "reasoning_content": "".join(one.thinking for one in blocks if isinstance(one, _Thinking)),
                "tool_calls": [
                    {"id": one.id, "function": {"name": one.name, "arguments": one.input}} for one in uses
                ],
            }


class _Choice(Lenient):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Output(Lenient):
    effort: str | None = None
    format: Json | None = None


class _Request(Open):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "mcp_servers": ("this server reaches no other", []),
        "container": ("this server runs no code",),
    }

    messages: list[_Turn] = Field(min_length=1)
    system: Annotated[list[_Text], BeforeValidator(_blocks)] = []
    tools: list[Json] = []
    tool_choice: _Choice = _Choice()
    output_config: _Output = _Output()
    output_format: Json | None = None

    def chat(self) -> ChatBody:
        system = [
            block.text.partition("\n")[2] if block.text.startswith(_BILLING) else block.text
            for block in self.system
        ]
        rules = [{"role": "system", "content": list(filter(None, system))}] * any(system)
        choice = self.tool_choice
        fields = {
            "messages": [*rules, *_messages(self.messages)],
            "tools": list(map(_tool, self.tools)),
            "tool_choice": {"function": {"name": choice.name}} if choice.type == "tool" else choice.type,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": self.output_config.format or self.output_format,
            "reasoning_effort": self.output_config.effort,
        }
        return read(ChatBody, single(self.rest) | fields)


def _tool(tool: Json) -> Json:
    function = {
        "parameters" if name == "input_schema" else name: tool[name] for name in tool if name != "type"
    }
    return {"type": None if tool.get("type") == "custom" else tool.get("type"), "function": function}


class _Shape(BlockShape):
    def whole(self, choices: Sequence[Piece]) -> Json:
        (reply,) = choices
        return self._message(list(map(_block, reply.parts))) | self._stop(reply.finish)

    def opening(self) -> Iterable[Json]:
        yield {"type": "message_start", "message": self._message([]) | self._stop(None)}

    def begin(self, number: int, block: Part) -> Iterable[Json]:
        yield {"type": "content_block_start", "index": number, "content_block": _block(block)}

    def add(self, number: int, part: Part) -> Iterable[Json]:
        kind, key = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": number, "delta": {"type": kind, key: part.text}}

    def end(self, number: int, block: Part, finish: str | None) -> Iterable[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": number, "delta": delta}
        yield {"type": "content_block_stop", "index": number}

    def ending(self, finish: str) -> Iterable[Json]:
        yield {"type": "message_delta", "delta": self._stop(finish), "usage": self._usage()}
        yield {"type": "message_stop"}

    def ping(self) -> str:
        return self.frame({"type": "ping"})

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        return head | {"model": self.model, "content": content, "usage": self._usage()}

    def _stop(self, finish: str | None) -> Json:
        found = self.first.stops.found if finish == "stop" else None
        return {
            "stop_reason": "stop_sequence" if found else _STOP_REASONS.get(finish or ""),
            "stop_sequence": found,
        }

    def _usage(self) -> Json:
        prompt, cached, reply = self.usage
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply,
        }


def _block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments_of(part.text)}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.text else ""}
    return {"type": "text", "text": part.text}


def _answer(given: Json) -> Work:
    body = read(_Request, given).chat()
    return Work(body, lambda model, key: _Shape(model.service.chat(body, key)), prompt="messages")


def _count(given: Json) -> Work:
    return counting(read(_Request, given).chat())


DIALECT = Dialect(
    _error, {"/v1/messages": _answer, "/v1/messages/count_tokens": _count}, prefix="/v1/messages"
)
