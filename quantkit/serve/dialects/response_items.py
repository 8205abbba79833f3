"""The input items and tools of the Responses API, as the messages and functions of a chat."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from quantkit.serve.messages import Content
from quantkit.serve.reading import Json, Open

_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Format(Open):
    definition: str = ""


class Offer(Open):
    """A tool, or a namespace of tools. A custom tool takes one text, and becomes a function of that."""

    type: str = "function"
    name: str = ""
    description: str = ""
    format: _Format = _Format()
    tools: list["Offer"] = []

    def tool(self, namespace: str = "", preface: str = "") -> Json:
        grammar = self.format.definition and f"The input has this grammar:\n{self.format.definition}"
        is_custom = self.type == "custom"
        function = self.rest | {
            "name": flat_name(namespace, self.name),
            "description": "\n\n".join(filter(None, [preface, self.description, grammar])),
            **({"parameters": _ONE_TEXT} if is_custom else {}),
        }
        return {"type": "function" if is_custom else self.type, "function": function}


class Offered(NamedTuple):
    namespace: str
    offer: Offer
    tool: Json


def flattened(offers: Sequence[Offer]) -> Iterator[Offered]:
    """Only the first tool of a namespace has the namespace's description."""
    for offer in offers:
        if offer.type != "namespace":
            yield Offered("", offer, offer.tool())
        for index, inner in enumerate(offer.tools):
            yield Offered(offer.name, inner, inner.tool(offer.name, "" if index else offer.description))


class Said(Open):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []
    status: str = ""


class _Called(Open):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    namespace: str = ""
    name: str
    arguments: str = ""
    input: str = ""

    @property
    def call(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        function = {"name": flat_name(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "function": function}


class _Result(Open):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = []


class _Passage(Open):
    text: str = ""


class _Thought(Open):
    type: Literal["reasoning"]
    content: list[_Passage] = []
    summary: list[_Passage] = []


class MoreTools(Open):
    type: Literal["additional_tools"]
    tools: list[Offer] = []


class _Searched(Open):
    """In a conversation that began with OpenAI. What was found is in the message that follows."""

    type: Literal["web_search_call", "file_search_call"]


def _items(value: Any) -> Any:
    value = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(value, list):
        return value
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in value
    ]


_Item = Said | _Called | _Result | _Thought | MoreTools | _Searched
Items = Annotated[
    list[Annotated[_Item, Field(discriminator="type")]], BeforeValidator(_items), Field(min_length=1)
]


def messages_of(instructions: str, items: Sequence[_Item]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": [instructions]}] if instructions else []

    def assistant(*unless: str) -> Json:
        """A turn's reasoning, text and calls are items of their own, in this order."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, _Thought):
            text = "\n".join(part.text for part in item.content or item.summary)
            assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif isinstance(item, _Called):
            assistant().setdefault("tool_calls", []).append(item.call)
        elif isinstance(item, _Result):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, Said) and item.role == "assistant":
            assistant("content")["content"] = item.content
        elif isinstance(item, Said):
            messages.append({"role": item.role, "content": item.content})
    if rules := list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)):
        content = [part for message in rules for part in message["content"]]
        messages[: len(rules)] = [{"role": "system", "content": content}]
    return messages
