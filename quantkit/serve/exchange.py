"""Sends one order's reply, and withdraws the order as soon as its client is gone."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterable

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from quantkit.serve.config import Config
from quantkit.serve.generation import Piece
from quantkit.serve.metrics import Metrics
from quantkit.serve.refusals import ClientGoneError, RequestError
from quantkit.serve.shapes import Json, Shape
from quantkit.serve.worker import Worker

_LOG = logging.getLogger("quantkit")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]
# Clients that split lines by Unicode's rules would break an event at these, so JSON is sent as ASCII.
_JSON = json.JSONEncoder(ensure_ascii=True, separators=(",", ":"))


class Exchange(Response):
    def __init__(self, shape: Shape, worker: Worker, metrics: Metrics, config: Config) -> None:
        self._shape, self._worker, self._metrics, self._config = shape, worker, metrics, config
        self._generations, self._alarm = shape.order.generations, asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), self._config.timeout)

        try:
            self._worker.submit(self._generations, self._alarm)
        except RequestError as refusal:
            await refusal.response()(scope, receive, send)
            return
        self._watcher = asyncio.ensure_future(self._watch(receive))
        try:
            if self._shape.order.body.stream:
                await self._stream(send_in_time)
            else:
                await (await self._whole())(scope, receive, send_in_time)
        except (ClientGoneError, asyncio.TimeoutError, OSError):  # apart before Python 3.11
            self._metrics.disconnects.inc()
        finally:
            self._watcher.cancel()
            self._worker.withdraw(self._generations)
            self._report()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._alarm.set()

    async def _news(self) -> AsyncIterator[list[tuple[int, Piece]]]:
        """The pieces that are ready, each with the number of its choice."""
        unfinished = len(self._generations)
        while unfinished:
            await self._alarm.wait()
            self._alarm.clear()
            if self._watcher.done():
                raise ClientGoneError
            news = [
                (index, generation.pieces.popleft())
                for index, generation in enumerate(self._generations)
                for _ in range(len(generation.pieces))
            ]
            for _, piece in news:
                if piece.error:
                    raise RequestError.of(piece.error)
                unfinished -= bool(piece.finish)
            yield news

    async def _whole(self) -> Response:
        pieces: list[list[Piece]] = [[] for _ in self._generations]
        try:
            async for news in self._news():
                for index, piece in news:
                    pieces[index].append(piece)
        except RequestError as failure:
            return failure.response()
        return JSONResponse(self._shape.whole(pieces))

    async def _stream(self, send: Send) -> None:
        async def write(chunks: Iterable[Json]) -> None:
            if events := "".join(f"data: {_JSON.encode(chunk)}\n\n" for chunk in chunks):
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._shape.opening())
        try:
            async for news in self._news():
                await write(chunk for index, piece in news for chunk in self._shape.chunks(index, piece))
        except RequestError as failure:
            await write([failure.body])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _report(self) -> None:
        usage = self._shape.usage()
        prompt, chosen = usage["prompt_tokens"], usage["completion_tokens"]
        self._metrics.prompt_tokens.inc(prompt)
        self._metrics.completion_tokens.inc(chosen)
        if self._config.verbose:
            cached, speed = (
                usage["prompt_tokens_details"]["cached_tokens"],
                self._shape.timings()["predicted_per_second"],
            )
            _LOG.info(
                "Prompt: %d tokens, %d of them cached. Reply: %d tokens, %.1f/s.",
                prompt,
                cached,
                chosen,
                speed,
            )
