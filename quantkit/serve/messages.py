"""The messages and tools of a conversation."""

import base64
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from quantkit.serve.reading import Json, Lenient, Open, arguments_of, note_ignored, unsupported

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# The client runs these, but only their vendor's models know their parameters.
_BUILT_IN = re.compile(r"custom|(local_)?shell|apply_patch|(bash|text_editor|computer)(_\w+)?")


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def image_data(value: Any) -> bytes:
    """From base64, bare or in a data: URL."""
    if isinstance(value, str):
        encoded = value.partition(",")[2] if value[:5].lower() == "data:" else value
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            pass
    raise ValueError("this server fetches no URL and opens no file. Send the image's bytes in base64")


def _part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if isinstance(kind := part.get("type", "text"), str) and kind in _TEXT_KEYS:
        key, content = _TEXT_KEYS[kind], part.get(_TEXT_KEYS[kind])
    elif kind in ("image_url", "input_image"):
        key, url = "image_url", part.get("image_url")
        content = image_data(url.get("url") if isinstance(url, dict) else url)
    else:
        raise ValueError(f"a part of the type {kind!r:.40} is not supported. Send text and images")
    for name in part.keys() - {"type", key}:
        note_ignored(name)
    return content


Image = Annotated[bytes, BeforeValidator(image_data)]
Content = Annotated[list[Annotated[str | bytes, BeforeValidator(_part)]], BeforeValidator(listed)]
"""Texts, and images as the bytes of their files."""


def _arguments(value: Any) -> Any:
    return arguments_of(value) if isinstance(value, str) else value


class CalledFunction(Open):
    name: str
    arguments: Annotated[Json, BeforeValidator(_arguments)] = {}


_Kind = Annotated[Literal["function"], BeforeValidator(lambda kind: kind or "function")]  # Go sends ""


class Call(Open):
    id: str = ""
    type: _Kind = "function"
    function: CalledFunction


class Message(Open):
    """Clients send our replies back with fields of their own, and templates may read any."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str = ""
    tool_calls: list[Call] = []
    tool_call_id: str = ""
    name: str = ""

    @classmethod
    def spelled_out(cls, given: Json) -> Json:
        given = dict(given)
        for name in ("thinking", "reasoning"):
            if isinstance(text := given.pop(name, None), str):
                given["reasoning_content"] = given.get("reasoning_content") or text
        if call := given.pop("function_call", None):
            given["tool_calls"] = given.get("tool_calls") or [{"function": call}]
        return given | {"role": "tool"} if given.get("role") == "function" else given


class Function(Lenient):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Lenient):
    type: _Kind = "function"
    function: Function

    @property
    def for_template(self) -> Json:
        return {
            "type": self.type,
            "function": self.function.model_dump(include={"name", "description", "parameters"}),
        }


def functions_among(tools: list[Any], may_call: bool) -> list[Any]:
    """Agents always offer their vendor's hosted tools, such as web search. The model is not told of them.

    A request with no other tool is made for their sake, though, and the model would make up what they found.
    """
    kinds = [(isinstance(tool, dict) and tool.get("type")) or "function" for tool in tools]
    functions = [tool for tool, kind in zip(tools, kinds, strict=True) if kind == "function"]
    for kind in (str(kind)[:60] for kind in kinds if kind != "function"):
        if may_call and (not functions or _BUILT_IN.fullmatch(kind)):
            raise unsupported(f"The tool type {kind!r}", "a model can call only functions here", "tools")
        note_ignored(kind, "tool type")
    return functions


Tools = Annotated[list[Tool], Field(max_length=1024)]
