"""Parses and tokenizes requests off the event loop, for as long as that is of use to their clients."""

import asyncio
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from quantkit.serve.refusals import ClientGoneError, too_long
from quantkit.text.tokenizer import Tokenizer
from quantkit.text.watching import WATCHER

_Result = TypeVar("_Result")

LARGE_BYTES = 128 << 10
"""Larger bodies take turns: tokenizing one endless word needs hundreds of times its size."""
_THREADS = 4  # they share the interpreter, and more would only take it from the batch and the event loop
_COUNTED_BYTES = 512 << 10  # past this, the exact length of a prompt that cannot fit is not worth the wait
_LONG_TEXT = 1 << 16


class Preparer:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._small_turns, self._large_turns = asyncio.Semaphore(_THREADS), asyncio.Semaphore(1)

    async def run(
        self, work: Callable[[bytes], _Result], request: Request, prompt: str | None = None
    ) -> _Result:
        """Gives `work` the body. `prompt` names the field whose tokens must fit the context."""
        body, has_started, is_gone = request.scope["body"], False, threading.Event()
        limited = prompt if len(body) > _COUNTED_BYTES else None

        def watch(made: int, rest: str) -> None:
            if is_gone.is_set():
                raise ClientGoneError
            if limited and (count := made + self._fewest_tokens(rest)) > self._context:
                raise too_long(f"at least {count}", self._context, limited)

        async def in_turn() -> _Result:
            nonlocal has_started
            async with self._large_turns if len(body) > LARGE_BYTES else self._small_turns:
                has_started = True
                WATCHER.set(watch)
                return await run_in_threadpool(work, body)

        async def notice_leaving() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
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

    def _fewest_tokens(self, text: str) -> int:
        """None of its tokens is longer than the longest that has only its bytes."""
        if len(text) < _LONG_TEXT:
            return 0
        present = (" " + "".join(set(text))).encode()
        fitting = (len(token) for token in self._longest_first if not token.translate(None, present))
        return len(text) // max(next(fitting, 1), 1)

    @cached_property
    def _longest_first(self) -> list[bytes]:
        tokens = (self._tokenizer.token_bytes(token, True) for token in range(self._tokenizer.vocab_size))
        return sorted(tokens, key=len, reverse=True)
