"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import count, takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from quantkit.serve.bodies import ChatBody
from quantkit.serve.dialects.dialect import BlockShape, Dialect, Work, single
from quantkit.serve.dialects.openai import counting, error_of
from quantkit.serve.messages import Content
from quantkit.serve.parts import Part, Piece
from quantkit.serve.reading import Json, Lenient, Open, read
from quantkit.serve.service import Order

_NOT_STORED = "this server stores nothing, so send the whole conversation as input"
_LOGPROBS = "message.output_text.logprobs"


class _Said(Open):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []
    status: str = ""


class _Called(Open):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: str = ""


class _Result(Open):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Content = []


class _Passage(Open):
    text: str = ""


class _Thought(Open):
    type: Literal["reasoning"]
    content: list[_Passage] = []
    summary: list[_Passage] = []


def _items(value: Any) -> Any:
    value = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(value, list):
        return value
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in value
    ]


class _Text(Lenient):
    format: Json = {}


class _Request(Open):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), (_NOT_STORED, "")),
        "background": ("a reply cannot be fetched later", False),
    }

    input: Annotated[
        list[Annotated[_Said | _Called | _Result | _Thought, Field(discriminator="type")]],
        BeforeValidator(_items),
        Field(min_length=1),
    ]
    instructions: str = ""
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = _Text()
    include: list[str] = []

    def chat(self) -> ChatBody:
        form, last = self.text.format, self.input[-1]
        schema = {name: value for name, value in form.items() if name != "type"}
        fields = {
            "messages": self._messages(),
            "tools": list(map(_nested, self.tools)),
            "tool_choice": _nested(self.tool_choice)
            if isinstance(self.tool_choice, dict)
            else self.tool_choice,
            "response_format": {"type": form.get("type"), "json_schema": schema or None} if form else None,
            "logprobs": _LOGPROBS in self.include or bool(self.rest.get("top_logprobs")),
            "continue_final_message": False
            if isinstance(last, _Said) and last.status == "completed"
            else None,
        }
        return read(ChatBody, single(self.rest) | fields)

    def _messages(self) -> list[Json]:
        messages: list[Json] = (
            [{"role": "system", "content": [self.instructions]}] if self.instructions else []
        )

        def assistant(*unless: str) -> Json:
            """A turn's reasoning, text and calls are items of their own, in this order."""
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless)):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, _Thought):
                text = "\n".join(part.text for part in item.content or item.summary)
                assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            elif isinstance(item, _Called):
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            elif isinstance(item, _Result):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.role == "assistant":
                assistant("content")["content"] = item.content
            else:
                messages.append({"role": item.role, "content": item.content})
        # Many templates take only one system message.
        if rules := list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)):
            content = [part for message in rules for part in message["content"]]
            messages[: len(rules)] = [{"role": "system", "content": content}]
        return messages


def _nested(tool: Json) -> Json:
    return {"type": tool.get("type"), "function": {name: tool[name] for name in tool if name != "type"}}


class _Shape(BlockShape):
    def __init__(self, order: Order, request: _Request) -> None:
        super().__init__(order)
        self._request, self._id, self._numbers = request, secrets.token_hex(12), count()
        self._output: list[Json] = []
        self._scores: list[Json] = []
        self._sent_scores = 0

    def whole(self, choices: Sequence[Piece]) -> Json:
        (reply,) = choices
        self._scores = self.logprobs(reply.scores)
        for number, block in enumerate(reply.parts):
            self._finished(number, block, reply.finish if number == len(reply.parts) - 1 else None)
        return self._response(_status(reply.finish))

    def opening(self) -> Iterable[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def chunks(self, index: int, piece: Piece) -> Iterable[Json]:
        self._scores += self.logprobs(piece.scores) if piece.scores else ()
        return super().chunks(index, piece)

    def begin(self, number: int, block: Part) -> Iterable[Json]:
        item = self._item(number, block, "in_progress")
        yield self._event(
            "output_item.added",
            output_index=number,
            item=item | {"content": []} if "content" in item else item,
        )
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(number, block), part=_content(block, []))

    def add(self, number: int, part: Part) -> Json:
        fields = self._place(number, part) | {"delta": part.text}
        if part.kind == "text":
            fields["logprobs"], self._sent_scores = self._scores[self._sent_scores :], len(self._scores)
        return self._event(f"{_EVENTS[part.kind]}.delta", **fields)

    def end(self, number: int, block: Part, finish: str | None) -> Iterable[Json]:
        item, place, done = (
            self._finished(number, block, finish),
            self._place(number, block),
            _EVENTS[block.kind],
        )
        if block.kind == "call":
            yield self._event(f"{done}.done", **place, name=block.name, arguments=block.text)
        else:
            scores = {"logprobs": self._scores} if block.kind == "text" else {}
            yield self._event(f"{done}.done", **place, text=block.text, **scores)
            yield self._event("content_part.done", **place, part=item["content"][0])
        yield self._event("output_item.done", output_index=number, item=item)

    def ending(self, finish: str) -> Iterable[Json]:
        yield self._event(_status(finish), response=self._response(_status(finish)))

    def failure(self, error: Json) -> Json:
        cause = {"code": "server_error", "message": error["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _place(self, number: int, part: Part) -> Json:
        place = {"item_id": f"{_PREFIXES[part.kind]}_{self._id}{number}", "output_index": number}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _finished(self, number: int, block: Part, finish: str | None) -> Json:
        self._output.append(item := self._item(number, block, _status(finish)))
        return item

    def _item(self, number: int, block: Part, status: str) -> Json:
        item = {"id": self._place(number, block)["item_id"], "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.id,
                "name": block.name,
                "arguments": block.text,
            }
        own: Json = (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [_content(block, self._scores)]}

    def _response(self, status: str) -> Json:
        request, body, (prompt, cached, reply) = self._request, self.order.body, self.usage
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": self.first.reasoned},
            "total_tokens": prompt + reply,
        }
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(self._output),
            "usage": None if status == "in_progress" else usage,
            "instructions": request.instructions or None,
            "tools": request.tools,
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.rest.get("parallel_tool_calls", True),
            "text": {"format": request.text.format or {"type": "text"}},
            "temperature": body.temperature,
            "top_p": body.top_p,
            "max_output_tokens": None if body.max_tokens < 0 else body.max_tokens,
            "metadata": request.rest.get("metadata", {}),
            "store": False,
        }


_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


def _content(block: Part, scores: list[Json]) -> Json:
    notes = {"annotations": [], "logprobs": scores} if block.kind == "text" else {}
    return {"type": _EVENTS[block.kind], "text": block.text, **notes}


def _status(finish: str | None) -> str:
    return "incomplete" if finish == "length" else "completed"


def _respond(given: Json) -> Work:
    body = (request := read(_Request, given)).chat()
    return Work(body, lambda model, key: _Shape(model.service.chat(body, key), request), prompt="input")


def _count(given: Json) -> Work:
    return counting(read(_Request, given).chat(), object="response.input_tokens")


DIALECT = Dialect(
    error_of,
    {
        **dict.fromkeys(("/v1/responses", "/responses"), _respond),
        **dict.fromkeys(("/v1/responses/input_tokens", "/responses/input_tokens"), _count),
    },
)
