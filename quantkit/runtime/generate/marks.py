"""Foresees where later prompts will part from this one, so that recurrent state is kept there."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from quantkit.errors import TemplateError
from quantkit.runtime.cache.pages import common_length

_Messages: TypeAlias = Sequence[Mapping[str, Any]]
_OTHER_QUESTION = {"role": "user", "content": "?"}
_REPLY_OPENING = 16  # more tokens than a template writes to open the assistant's message


def text_marks(prompt: Sequence[int]) -> list[int]:
    """A raw prompt may be a chat that the client rendered, whose next turn opens this reply differently."""
    return [len(prompt) - _REPLY_OPENING]


def chat_marks(
    prompt: list[int], messages: _Messages, encode: Callable[[_Messages, bool], list[int]]
) -> list[int]:
    """For another chat with this system prompt, for an edit of the last question, and for the next turn.

    The next turn parts right after the last question if the template then drops the reasoning since.
    """
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions:
        return text_marks(prompt)
    others = [[*messages[:index], _OTHER_QUESTION] for index in {questions[0], questions[-1]} if index]
    marks = []
    for other in [*others, messages[: questions[-1] + 1]]:
        with suppress(TemplateError):  # it took the real conversation, and a mark only saves time
            marks.append(common_length(prompt, encode(other, False)))
    return marks
