"""Renders a conversation whose last message is left open, for the model to go on with."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from quantkit.errors import TemplateError

CONTINUE = "continue_final_message"
"""The variable that asks for it. Transformers has an argument of this name."""
_REASONING = ("reasoning_content", "thinking", "reasoning")


def left_open(render: Callable[[dict[str, Any], bool], str], variables: Mapping[str, Any]) -> str:
    """Up to the end of the message's content, or of its reasoning if it has no content yet."""
    *earlier, last = variables["messages"]
    fields = ["content"] if last.get("content") else [key for key in _REASONING if key in last]
    # A mark after the text shows where it ends, and keeps templates from trimming that end.
    mark = f"1{secrets.randbelow(10**30):030}"
    marked = {**last, **{key: last[key] + mark for key in fields}}
    text = render({**variables, CONTINUE: False, "messages": [*earlier, marked]}, False)
    if mark not in text:
        raise TemplateError(
            f"The chat template leaves out the last message's {fields[0] if fields else 'content'}, so it "
            "cannot be continued. End the conversation with the user's message."
        )
    return text[: text.rindex(mark)]
