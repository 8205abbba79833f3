"""The routes of every dialect, the chat page, health and metrics."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from quantkit.errors import Error
from quantkit.serve.dialects.table import DIALECTS
from quantkit.serve.http.endpoint import Endpoint
from quantkit.serve.http.exchange import refusal
from quantkit.serve.http.guard import Guard
from quantkit.serve.http.metrics import Metrics
from quantkit.serve.http.page import file_routes, markdown_route
from quantkit.serve.http.preparation import Preparer
from quantkit.serve.pool import Pool
from quantkit.serve.refusals import RequestError

_HEALTH = ("/health", "/v1/health")


def new_app(pool: Pool) -> ASGIApp:
    config, metrics, preparer = pool.config, Metrics(pool), Preparer()

    async def health(request: Request) -> Response:
        for model in pool.loaded:
            model.check_health()
        return JSONResponse({"status": "ok"})

    async def measurements(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route(path, Endpoint(translation, pool, preparer, metrics), methods=[method])
        for dialect in DIALECTS
        for method, translations in (("POST", dialect.posts), ("GET", dialect.gets))
        for path, translation in translations.items()
    ]
    routes += [*(Route(path, health) for path in _HEALTH), Route("/metrics", measurements)]
    page = file_routes()
    if config.page:
        routes += [*page, markdown_route(config.max_text)]
    handlers = dict.fromkeys((Error, HTTPException, Exception), _on_failure)
    app: ASGIApp = Starlette(routes=routes, exception_handlers=handlers)
    app = Guard(app, config, metrics, frozenset((*_HEALTH, *(route.path for route in page))))
    if config.origins:
        app = CORSMiddleware(app, config.origins, allow_methods=("GET", "POST"), allow_headers=("*",))
    return app


async def _on_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"There is no {request.method} {request.scope['path'][:200]}. See docs/clients.md for the routes."
        )
        error = RequestError(message, status=error.status_code, headers=error.headers)
    return refusal(RequestError.of(error), request.scope)
