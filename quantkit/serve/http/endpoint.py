"""The way of every request: it is translated, given its model, prepared and answered."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from quantkit.errors import Error
from quantkit.serve.dialects.dialect import Query, Shape, Translation, Work
from quantkit.serve.http.exchange import Exchange
from quantkit.serve.http.metrics import Metrics
from quantkit.serve.http.preparation import Limit, Preparer, check_client, until_gone
from quantkit.serve.loaded import Loaded
from quantkit.serve.pool import Pool
from quantkit.serve.reading import object_of
from quantkit.serve.refusals import ClientGoneError, RequestError, full

_CLIENT_GONE = 499  # as in nginx. Nobody receives it, but /metrics counts it.
_QUICK_BYTES = 8 << 10  # reading these takes less time than handing them to a thread


class Endpoint:
    def __init__(self, translation: Translation, pool: Pool, preparer: Preparer, metrics: Metrics) -> None:
        self._translation, self._pool, self._preparer, self._metrics = translation, pool, preparer, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, pool = Request(scope, receive), self._pool
        try:
            if not isinstance(asked := await self._read(request), Work):
                if scope["path"].endswith(("/models", "/tags")):
                    await pool.refresh()
                await JSONResponse(asked(pool))(scope, receive, send)
                return
            await pool.refresh(asked.body.model)
            model = pool.find(asked.body.model, asked.task)
            if model.card.task != "generate" and model.users >= pool.config.places:
                raise full(f"its slots and queue hold {pool.config.places} requests")
            async with pool.using(model, asked.body.keep_alive, partial(until_gone, receive)) as loaded:
                await (await self._answer(asked, loaded, request))(scope, receive, send)
        except ClientGoneError:
            self._metrics.disconnects.inc()
            await Response(status_code=_CLIENT_GONE)(scope, receive, send)

    async def _read(self, request: Request) -> Work | Query:
        if request.method != "POST":
            return self._translation({**request.query_params, **request.path_params})
        if len(data := request.scope["body"]) <= _QUICK_BYTES:
            return self._translated(data)
        return await self._preparer.run(partial(self._translated, data), request)

    def _translated(self, data: bytes) -> Work | Query:
        """Only images may make a body large: parsing and tokenizing take many times a text's size."""
        most = self._pool.config.max_text
        if len(data) <= most:
            return self._translation(object_of(data))
        if sum(map(data.count, b",:[{")) <= most // 4:
            asked = self._translation(object_of(data))
            images = asked.body.images if isinstance(asked, Work) else ()
            if len(data) - sum(map(len, images)) * 1.4 <= most:  # base64, with line breaks
                return asked
        raise RequestError(
            f"Apart from images, the body is over the limit of {most} bytes. Send less, or start the server "
            "with a larger --max-body.",
            status=413,
            code="request_too_large",
        )

    async def _answer(self, work: Work, model: Loaded, request: Request) -> ASGIApp:
        def prepare() -> Any:
            answer = work.answer(model, request.scope["key"])
            return JSONResponse(answer) if isinstance(answer, dict) else answer

        limit = Limit(work.prompt, model) if work.prompt else None
        try:
            with model.worker.preparing() if model.worker and work.task else nullcontext():
                answer = await self._preparer.run(prepare, request, limit)
            if isinstance(answer, Shape):
                assert model.worker
                return Exchange(answer, model.worker, self._metrics, self._pool.config)
            if isinstance(answer, Response):
                return answer
            return await self._preparer.run(
                lambda: JSONResponse(answer(check_client)), request, turns=model.turns
            )
        except Error as error:  # clients know the model by its name, and not by where it lies
            refusal = RequestError.of(error)
            refusal.message = refusal.message.replace(str(model.engine.file.path), model.name)
            raise refusal from None
