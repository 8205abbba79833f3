"""Leaves out the oldest turns of a chat that has outgrown the context, if its client asks for that."""

import logging
from bisect import bisect_left
from collections.abc import Callable

from quantkit.serve.bodies import ChatBody
from quantkit.serve.refusals import RequestError

_USUAL_REPLY = 1024


def prompt_room(context: int, max_tokens: int) -> int:
    """How long a prompt that the server cuts to fit may be, so that the reply has room."""
    return context - min(context // 4, max_tokens if max_tokens >= 0 else _USUAL_REPLY)


def truncated(body: ChatBody, room: int, encode: Callable[[ChatBody], list[int]]) -> ChatBody:
    """System messages stay, and so does all from the user's last message on, even if that is too long."""

    def since(start: int) -> ChatBody:
        rules = [one for one in body.messages[:start] if one.role in ("system", "developer")]
        return body.model_copy(update={"messages": rules + body.messages[start:]})

    def fits(start: int) -> bool:
        try:
            return len(encode(since(start))) <= room
        except RequestError as error:  # counting a very long text ends early
            if error.code != "context_length_exceeded":
                raise
            return False

    starts = [index for index, message in enumerate(body.messages) if message.role == "user"][1:]
    if not starts or fits(0):
        return body
    rest = since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
    logging.getLogger("quantkit").warning(
        "Leaving out the oldest %d message(s) of a chat that is too long. A larger context (-c) keeps more.",
        len(body.messages) - len(rest.messages),
    )
    return rest
