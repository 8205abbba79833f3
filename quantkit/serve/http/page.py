"""The files of the chat page, and the route that parses its Markdown."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from quantkit.serve.http.markdown import Source, parsed
from quantkit.serve.http.preparation import Preparer
from quantkit.serve.reading import object_of, read
from quantkit.serve.refusals import ClientGoneError, RequestError

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or browsers look up the hosts that a reply links to
    "Cache-Control": "no-cache",  # the modules of two versions must not mix
}


def file_routes() -> list[Route]:
    return [
        Route("/" if file.name == "index.html" else f"/page/{file.name}", _file(file.read_bytes(), kind))
        for file in files("quantkit.serve").joinpath("page").iterdir()
        if (kind := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    ]


def _file(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return endpoint


def markdown_route(most_bytes: int) -> Route:
    preparer = Preparer()  # its own, so that no prompt waits for it

    async def endpoint(request: Request) -> Response:
        if len(body := request.scope["body"]) > most_bytes:
            raise RequestError(f"The body is over the limit of {most_bytes} bytes. Send less.", status=413)
        try:
            return await preparer.run(
                lambda: JSONResponse(parsed(read(Source, object_of(body)).text)), request
            )
        except ClientGoneError:
            return Response(status_code=204)

    return Route("/page/markdown", endpoint, methods=["POST"])
