"""Sends one order's reply, and withdraws the order as soon as its client is gone."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from quantkit.serve.config import Config
from quantkit.serve.dialects.dialect import Shape
from quantkit.serve.dialects.table import dialect_of
from quantkit.serve.http.metrics import Metrics
from quantkit.serve.http.preparation import until_gone
from quantkit.serve.parts import Piece, whole
from quantkit.serve.reading import Json
from quantkit.serve.refusals import ClientGoneError, RequestError
from quantkit.serve.worker import Worker

_LOG = logging.getLogger("quantkit")
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # the second for nginx
_LEAST_PING_SECONDS = 0.05


def refusal(error: RequestError, scope: Scope) -> Response:
    return JSONResponse(dialect_of(scope["path"]).error(error), error.status, error.headers)


class Exchange:
    def __init__(self, shape: Shape, worker: Worker, metrics: Metrics, config: Config) -> None:
        self._shape, self._worker, self._metrics, self._config = shape, worker, metrics, config
        self._generations, self._alarm = shape.order.generations, asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._has_written = self._owes_ping = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            await asyncio.wait_for(send(message), self._config.timeout)

        self._worker.submit(self._generations, self._alarm)
        self._watcher = asyncio.ensure_future(self._watch(receive))
        try:
            if self._shape.order.body.stream:
                await self._stream(scope, send_in_time)
            else:
                await (await self._whole())(scope, receive, send_in_time)
        except (ClientGoneError, asyncio.TimeoutError, OSError):  # apart before Python 3.11
            self._metrics.disconnects.inc()
        finally:
            self._watcher.cancel()
            if self._timer:
                self._timer.cancel()
            self._worker.withdraw(self._generations)
            self._report()

    async def _watch(self, receive: Receive) -> None:
        await until_gone(receive)
        self._alarm.set()

    def _tick(self, seconds: float) -> None:
        """Twice in an interval, so that no silence is longer than one, and tokens need no timer."""
        if not self._has_written:
            self._owes_ping = True
            self._alarm.set()
        self._has_written = False
        self._timer = asyncio.get_running_loop().call_later(seconds / 2, self._tick, seconds)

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
        async for news in self._news():
            for index, piece in news:
                pieces[index].append(piece)
        return JSONResponse(self._shape.whole(list(map(whole, pieces))))

    async def _stream(self, scope: Scope, send: Send) -> None:
        shape = self._shape

        async def write(chunks: Iterable[Json]) -> None:
            if events := "".join(map(shape.frame, chunks)) or (self._owes_ping and shape.ping()):
                self._has_written, self._owes_ping = True, False
                await send({"type": "http.response.body", "body": events.encode(), "more_body": True})

        headers = [(b"content-type", shape.MEDIA_TYPE.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(shape.opening())
        asked = shape.order.body.sse_ping_interval
        if (seconds := self._config.ping_seconds if asked is None else asked) > 0:
            self._has_written = True
            self._tick(max(seconds, _LEAST_PING_SECONDS))
        try:
            async for news in self._news():
                await write(self._chunks(news))
        except RequestError as failure:
            await write([shape.failure(dialect_of(scope["path"]).error(failure))])
        await send({"type": "http.response.body", "body": shape.END.encode()})

    def _chunks(self, news: list[tuple[int, Piece]]) -> list[Json]:
        try:
            return [chunk for index, piece in news for chunk in self._shape.chunks(index, piece)]
        except Exception as error:  # or the stream would break off without a word
            raise RequestError.of(error) from None

    def _report(self) -> None:
        prompt, cached, reply = self._shape.usage
        self._metrics.prompt_tokens.inc(prompt)
        self._metrics.completion_tokens.inc(reply)
        if self._config.verbose:
            speed = self._shape.timings()["predicted_per_second"]
            _LOG.info(
                "Prompt: %d tokens, %d of them cached. Reply: %d tokens, %.1f/s.",
                prompt,
                cached,
                reply,
                speed,
            )
