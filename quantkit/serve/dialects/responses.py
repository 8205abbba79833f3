"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

from quantkit.serve.bodies import ChatBody
from quantkit.serve.dialects.dialect import BlockShape, Dialect, Work, single
from quantkit.serve.dialects.openai import counting, error_of
from quantkit.serve.dialects.response_items import (
    Items,
    MoreTools,
    Offer,
    Offered,
    Said,
    flattened,
    messages_of,
)
from quantkit.serve.parts import Part, Piece
from quantkit.serve.reading import Json, Lenient, Open, arguments_of, read
from quantkit.serve.service import Order

_NOT_STORED = "this server stores nothing, so send the whole conversation as input"
_LOGPROBS = "message.output_text.logprobs"


class _Choice(Offer):
    namespace: str = ""
    mode: str = "auto"

    @property
    def plain(self) -> Json:
        if self.type != "allowed_tools":
            return self.tool(self.namespace)
        return {"allowed_tools": {"mode": self.mode, "tools": [one.tool for one in flattened(self.tools)]}}


class _Text(Lenient):
    format: Json = {}


class _Request(Open):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), (_NOT_STORED, "")),
        "background": ("a reply cannot be fetched later", False),
    }

    input: Items
    instructions: str = ""
    tools: list[Offer] = []
    tool_choice: str | _Choice = "auto"
    text: _Text = _Text()
    include: list[str] = []

    @cached_property
    def offered(self) -> list[Offered]:
        more = (tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools)
        return list(flattened([*self.tools, *more]))

    def chat(self) -> ChatBody:
        form, last, choice = self.text.format, self.input[-1], self.tool_choice
        schema = {name: value for name, value in form.items() if name != "type"}
        fields = {
            "messages": messages_of(self.instructions, self.input),
            "tools": [one.tool for one in self.offered],
            "tool_choice": choice if isinstance(choice, str) else choice.plain,
            "response_format": {"type": form.get("type"), "json_schema": schema or None} if form else None,
            "logprobs": _LOGPROBS in self.include or bool(self.rest.get("top_logprobs")),
            "continue_final_message": False
            if isinstance(last, Said) and last.status == "completed"
            else None,
        }
        return read(ChatBody, single(self.rest) | fields)


class _Shape(BlockShape):
    def __init__(self, order: Order, request: _Request) -> None:
        super().__init__(order)
        self._request, self._id, self._numbers = request, secrets.token_hex(12), count()
        self._output: list[Json] = []
        self._scores: list[Json] = []
        self._sent_scores = 0
        self._tools = {one.tool["function"]["name"]: one for one in request.offered}
        self._echoed = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)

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

    def add(self, number: int, part: Part) -> Iterable[Json]:
        if self._is_custom(self._open[0]):  # its text is still in JSON, and comes at its end
            return
        fields = self._place(number, part) | {"delta": part.text}
        if part.kind == "text":
            fields["logprobs"], self._sent_scores = self._scores[self._sent_scores :], len(self._scores)
        yield self._event(f"{_EVENTS[part.kind]}.delta", **fields)

    def end(self, number: int, block: Part, finish: str | None) -> Iterable[Json]:
        item, place, done = (
            self._finished(number, block, finish),
            self._place(number, block),
            _EVENTS[block.kind],
        )
        if self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        elif block.kind == "call":
            yield self._event(f"{done}.done", **place, name=item["name"], arguments=block.text)
        else:
            scores = {"logprobs": self._scores} if block.kind == "text" else {}
            yield self._event(f"{done}.done", **place, text=block.text, **scores)
            yield self._event("content_part.done", **place, part=item["content"][0])
        yield self._event("output_item.done", output_index=number, item=item)

    def ending(self, finish: str) -> Iterable[Json]:
        yield self._event(_status(finish), response=self._response(_status(finish)))

    def ping(self) -> str:
        """Codex times the silence between events, and a comment is none."""
        return self.frame(self._event("in_progress", response=self._response("in_progress")))

    def failure(self, error: Json) -> Json:
        cause = {"code": "server_error", "message": error["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _is_custom(self, block: Part) -> bool:
        return block.kind == "call" and self._tools[block.name].offer.type == "custom"

    def _place(self, number: int, part: Part) -> Json:
        place = {"item_id": f"{_PREFIXES[part.kind]}_{self._id}{number}", "output_index": number}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _finished(self, number: int, block: Part, finish: str | None) -> Json:
        self._output.append(item := self._item(number, block, _status(finish)))
        return item

    def _item(self, number: int, block: Part, status: str) -> Json:
        item = {"id": self._place(number, block)["item_id"], "status": status}
        if block.kind == "call":
            namespace, offer, _ = self._tools[block.name]
            item |= {"call_id": block.id, "name": offer.name} | (
                {"namespace": namespace} if namespace else {}
            )
            if self._is_custom(block):
                return item | {"type": "custom_tool_call", "input": arguments_of(block.text).get("input", "")}
            return item | {"type": "function_call", "arguments": block.text}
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
            "tools": self._echoed.get("tools", []),
            "tool_choice": self._echoed.get("tool_choice", "auto"),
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
