"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from quantkit.errors import Error
from quantkit.serve.bodies import ChatBody, DetokenizeBody, TextBody, TokenizeBody, parse
from quantkit.serve.config import Config
from quantkit.serve.exchange import Exchange
from quantkit.serve.guard import Guard
from quantkit.serve.metrics import Metrics
from quantkit.serve.preparation import Preparer
from quantkit.serve.refusals import ClientGoneError, RequestError
from quantkit.serve.service import Service
from quantkit.serve.shapes import ChatShape, Json, Shape, TextShape
from quantkit.serve.worker import Worker

_Endpoint = Callable[[Request], Awaitable[Response]]

_CLIENT_GONE = 499  # as in nginx. Nobody receives it, but /metrics counts it.
_HEALTH = ("/health", "/v1/health")
_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def new_app(service: Service, worker: Worker, config: Config) -> ASGIApp:
    metrics = Metrics(worker)
    routes = _Endpoints(service, worker, metrics, config).routes()
    if config.page:
        routes += [Route(path, _page_file(*file)) for path, file in _PAGE.items()]
    handlers = dict.fromkeys((Error, HTTPException, Exception), _on_failure)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    app = Guard(app, config, metrics, frozenset((*_HEALTH, *_PAGE)))
    if config.origins:
        app = CORSMiddleware(app, config.origins, allow_methods=("GET", "POST"), allow_headers=("*",))
    return app


def _page_file(name: str, media_type: str) -> _Endpoint:
    content = files("quantkit.serve").joinpath("page").joinpath(name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return endpoint


async def _on_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"There is no {request.method} {request.scope['path'][:200]}. See docs/serving.md for the routes."
        )
        error = RequestError(message, status=error.status_code, headers=error.headers)
    return RequestError.of(error).response()


class _Endpoints:
    def __init__(self, service: Service, worker: Worker, metrics: Metrics, config: Config) -> None:
        self._service, self._worker, self._metrics, self._config = service, worker, metrics, config
        self._tokenizer, self._created = service.tokenizer, int(time.time())
        self._preparer = Preparer(service.tokenizer, service.context)

    def routes(self) -> list[Route]:
        posts: dict[str, _Endpoint] = {
            "/v1/chat/completions": partial(self._generate, self._chat, "messages"),
            "/chat/completions": partial(self._generate, self._chat, "messages"),
            "/v1/completions": partial(self._generate, self._complete, "prompt"),
            "/tokenize": partial(self._convert, self._tokenize),
            "/detokenize": partial(self._convert, self._detokenize),
        }
        gets: dict[str, _Endpoint] = {
            **dict.fromkeys(_HEALTH, self._health),
            **dict.fromkeys(("/v1/models", "/models"), self._models),
            "/v1/models/{name:path}": self._model,
            "/metrics": self._measurements,
        }
        return [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
            *(Route(path, endpoint) for path, endpoint in gets.items()),
        ]

    async def _generate(
        self, prepare: Callable[[str, bytes], Shape], prompt: str, request: Request
    ) -> Response:
        try:
            with self._worker.preparing():
                shape = await self._preparer.run(partial(prepare, request.scope["key"]), request, prompt)
        except ClientGoneError:
            return self._gone()
        return Exchange(shape, self._worker, self._metrics, self._config)

    def _chat(self, key: str, data: bytes) -> Shape:
        order = self._service.chat(parse(ChatBody, data), key)
        return ChatShape(order, self._tokenizer, self._config.names[0], self._config.splits_reasoning)

    def _complete(self, key: str, data: bytes) -> Shape:
        order = self._service.complete(parse(TextBody, data), key)
        return TextShape(order, self._tokenizer, self._config.names[0])

    async def _convert(self, convert: Callable[[bytes], Json], request: Request) -> Response:
        try:
            return await self._preparer.run(lambda data: JSONResponse(convert(data)), request)
        except ClientGoneError:
            return self._gone()

    def _gone(self) -> Response:
        self._metrics.disconnects.inc()
        return Response(status_code=_CLIENT_GONE)

    def _tokenize(self, data: bytes) -> Json:
        body = parse(TokenizeBody, data)
        ids = self._tokenizer.encode(body.content, body.add_special, body.parse_special)
        if not body.with_pieces:
            return {"tokens": ids}
        entries = {token: {"id": token, "piece": self._piece(token)} for token in set(ids)}
        return {"tokens": [entries[token] for token in ids]}

    def _piece(self, token: int) -> str | list[int]:
        piece = self._tokenizer.token_bytes(token, special=True)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return list(piece)

    def _detokenize(self, data: bytes) -> Json:
        return {"content": self._tokenizer.decode(parse(DetokenizeBody, data).tokens, special=True)}

    async def _health(self, request: Request) -> Response:
        self._worker.check_alive()
        if self._worker.batch.failure:
            raise RequestError("The latest step of the model failed. See the server's log.", status=503)
        return JSONResponse({"status": "ok"})

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "quantkit"}

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._card, self._config.names))})

    async def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._config.names:
            message = f"There is no such model. This server has {self._config.names[0]}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return JSONResponse(self._card(name))

    async def _measurements(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
