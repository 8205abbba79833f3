"""What every request passes first: its origin, its key, and the size of its body."""

import asyncio
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantkit.serve.config import Config
from quantkit.serve.http.exchange import refusal
from quantkit.serve.http.metrics import Metrics
from quantkit.serve.http.preparation import LARGE_BYTES
from quantkit.serve.refusals import RequestError, full

_LINGER_SECONDS = 2
_MOST_HELD_BYTES = 512 << 20


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Guard:
    """Leaves the body in `scope["body"]` and the key in `scope["key"]`. The `public` paths need no key."""

    def __init__(self, app: ASGIApp, config: Config, metrics: Metrics, public: frozenset[str]) -> None:
        self._app, self._config, self._metrics, self._public = app, config, metrics, public
        self._large_bodies: dict[int, int] = {}
        """The bytes that each open request with a large one holds."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        request = Request(scope, receive)
        try:
            self._check_origin(request.headers)
            key = "" if scope["path"] in self._public else self._key(request.headers)
            body = await self._read_in_time(request)
        except RequestError as error:
            await _refuse(error, request, counting)
        except ClientDisconnect:
            pass
        else:
            await self._app({**scope, "body": body, "key": key}, receive, counting)
        finally:
            self._large_bodies.pop(id(request), None)

    def _check_origin(self, headers: Headers) -> None:
        """Browsers send a simple POST to any site without asking first, so CORS headers are not enough."""
        config, host, origin = (
            self._config,
            headers.get("host", "").lower(),
            headers.get("origin", "").lower(),
        )
        if "*" in config.origins:
            return
        if origin and origin not in config.origins and origin.partition("://")[2] != host:
            raise RequestError(
                "Pages of other origins may not use this server. Start it with --cors-origins to allow some.",
                status=403,
            )
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        named = {urlsplit(origin).netloc for origin in config.origins}
        if is_loopback(config.host) and not (config.api_keys or host in named or _is_local_name(host)):
            raise RequestError(
                "Without --api-key, this server answers only to localhost and to addresses. Set a key, or "
                "name this host in --cors-origins.",
                status=403,
            )

    def _key(self, headers: Headers) -> str:
        if not (keys := self._config.api_keys):
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both, of which one is a stand-in.
        for given in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if any(secrets.compare_digest(given.encode("latin-1"), key.encode()) for key in keys):
                return given
        raise RequestError(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )

    async def _read_in_time(self, request: Request) -> bytes:
        try:
            return await asyncio.wait_for(self._read(request), self._config.timeout)
        except asyncio.TimeoutError:  # apart before Python 3.11
            message = f"The body did not arrive within {self._config.timeout:g} s. Send it again."
            raise RequestError(message, status=408, headers={"Connection": "close"}) from None

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for part in request.stream():
            body += part
            self._check_size(len(body))
            if len(body) > LARGE_BYTES:
                self._hold(request, len(body))
        return bytes(body)

    def _hold(self, request: Request, size: int) -> None:
        config, self._large_bodies[id(request)] = self._config, size
        most = min(config.places * config.max_body, max(_MOST_HELD_BYTES, config.max_body))
        if sum(self._large_bodies.values()) > most:
            del self._large_bodies[id(request)]
            raise full("it holds too many large requests")

    def _check_size(self, size: int) -> None:
        if size > self._config.max_body:
            raise RequestError(
                f"The body is over the limit of {self._config.max_body} bytes. Send less, or start the "
                "server with a larger --max-body.",
                status=413,
                code="request_too_large",
            )


def _is_local_name(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or "localhost"
        return name.rpartition(".")[2] == "localhost" or bool(ipaddress.ip_address(name))
    return False


async def _refuse(error: RequestError, request: Request, send: Send) -> None:
    """Closing on unread data resets the connection, so a client that is still sending would see no reply."""

    async def discard() -> None:
        while (await request.receive()).get("more_body"):
            pass

    response = refusal(error, request.scope)
    await send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    if int(request.headers.get("content-length", 0)) and error.status != 408:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard(), _LINGER_SECONDS)
    await send({"type": "http.response.body"})
