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
    first, last, marks = questions[0], questions[-1], []
    with suppress(TemplateError):  # it took the real conversation, and a mark only saves time
        marks.append(common_length(prompt, encode([*messages[:first], _OTHER_QUESTION], False)))
        # Counted from the end, which spares tokenizing the history again.
        ending = encode(messages[last:], True) if last else prompt
        for question in (_OTHER_QUESTION, messages[last]):
            marks.append(len(prompt) - len(ending) + common_length(ending, encode([question], False)))
        return marks
    return [*marks, *text_marks(prompt)]
