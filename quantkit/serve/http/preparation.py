"""Parses, tokenizes and embeds off the event loop, for as long as that is of use to the client."""

import asyncio
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import Receive

from quantkit.serve.loaded import Loaded
from quantkit.serve.refusals import ClientGoneError, too_long
from quantkit.text.watching import WATCHER

_Result = TypeVar("_Result")

LARGE_BYTES = 128 << 10
"""Larger bodies take turns: tokenizing one endless word needs hundreds of times its size."""
_THREADS = 4  # they share the interpreter, and more would only take it from the batch and the event loop
_COUNTED_BYTES = 512 << 10  # past this, the exact length of a prompt that cannot fit is not worth the wait
_LONG_TEXT = 1 << 16


class Limit(NamedTuple):
    """The tokens of a field must fit a model's context."""

    field: str
    model: Loaded

    def check(self, made: int, rest: str) -> None:
        if (count := made + self._fewest_tokens(rest)) > (context := self.model.engine.context):
            raise too_long(f"at least {count}", context, self.field)

    def _fewest_tokens(self, text: str) -> int:
        """None of its tokens is longer than the longest that has only its bytes."""
        if len(text) < _LONG_TEXT:
            return 0
        present = (" " + "".join(set(text))).encode()
        fitting = (len(token) for token in self.model.longest_first if not token.translate(None, present))
        return len(text) // max(next(fitting, 1), 1)


def check_client(*progress: int) -> None:
    """For work that `Preparer` runs. It raises if the client has left."""
    if watcher := WATCHER.get():
        watcher(0, "")


async def until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Preparer:
    def __init__(self) -> None:
        self._small_turns, self._large_turns = asyncio.Semaphore(_THREADS), asyncio.Semaphore(1)

    async def run(
        self,
        work: Callable[[], _Result],
        request: Request,
        limit: Limit | None = None,
        turns: asyncio.Semaphore | None = None,
    ) -> _Result:
        size, has_started, is_gone = len(request.scope["body"]), False, threading.Event()

        def watch(made: int, rest: str) -> None:
            if is_gone.is_set():
                raise ClientGoneError
            if limit and size > _COUNTED_BYTES:
                limit.check(made, rest)

        async def in_turn() -> _Result:
            nonlocal has_started
            async with turns or (self._large_turns if size > LARGE_BYTES else self._small_turns):
                has_started = True
                WATCHER.set(watch)
                return await run_in_threadpool(work)

        async def notice_leaving() -> None:
            await until_gone(request.receive)
            is_gone.set()
            if not has_started:  # a thread cannot be cancelled, and keeps its turn until `watch` ends it
                task.cancel()

        task, listener = asyncio.create_task(in_turn()), asyncio.create_task(notice_leaving())
        try:
            await asyncio.wait([task])
        finally:
            listener.cancel()
        if is_gone.is_set() and (task.cancelled() or not task.exception()):
            raise ClientGoneError
        return task.result()
