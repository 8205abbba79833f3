"""Serves models until a signal comes."""

import asyncio
import logging
import math
import signal
import socket
import ssl
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import uvicorn

from quantkit.errors import ArgumentError
from quantkit.serve.catalog import Card
from quantkit.serve.config import Config
from quantkit.serve.http.app import new_app
from quantkit.serve.http.connections import Connections, connection_limit, tracked
from quantkit.serve.http.guard import is_loopback
from quantkit.serve.pool import Pool

_LOG = logging.getLogger("quantkit")
# Each step must win the interpreter back, which by default takes 5 ms while a long prompt is tokenized.
_SWITCH_SECONDS = 0.0005
_BACKLOG = 2048
_TICKS_BETWEEN_LOOKS = 20  # at the free memory: two seconds


def check_address(config: Config) -> None:
    """Finds in a moment what would otherwise fail after the model has loaded."""
    _listen(config).close()
    if config.ssl_cert_file:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_cert_file, config.ssl_key_file)
        except OSError as error:
            raise ArgumentError(
                f"Cannot use the certificate {config.ssl_cert_file}: {error}. Give it and its key as PEM."
            ) from error


def _listen(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ArgumentError(
            f"Cannot listen on {config.host}, port {config.port}: {cause}. Use another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on its own sockets
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or data that a client never reads keeps its connection open
        limit = min(math.ceil(1000 * config.timeout), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
    return listener


class Server(uvicorn.Server):
    def __init__(self, cards: Sequence[Card], config: Config) -> None:
        self._pool = Pool(cards, config)
        self._connections = Connections(connection_limit(config.places), config.timeout)
        super().__init__(
            uvicorn.Config(
                tracked(new_app(self._pool)),
                lifespan="off",
                ws="none",
                log_level="error",
                access_log=False,
                server_header=False,
                ssl_certfile=config.ssl_cert_file,
                ssl_keyfile=config.ssl_key_file,
            )
        )
        self._listener = _listen(config)
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http{'s' * bool(config.ssl_cert_file)}://{host}:{self._listener.getsockname()[1]}"
        if not (is_loopback(config.host) or config.api_keys):
            _LOG.warning("Anyone who can reach %s can use the model. Set --api-key to prevent that.", host)
        names = ", ".join(card.name for card in cards)
        self._notice = f"Serving {names} at {self.url} with {config.slots} slot(s)" + (
            f", which share a context of {self._pool.models[0].context:,} tokens."
            if len(cards) == 1
            else " each. A model is loaded when it is asked for."
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._accepting = asyncio.create_task(
            self._connections.accept(self._listener, self._protocol, self.config.ssl)
        )
        _LOG.info("%s", self._notice)

    def _protocol(self, state: dict[str, Any]) -> asyncio.Protocol:
        kind: Any = self.config.http_protocol_class
        protocol: asyncio.Protocol = kind(config=self.config, server_state=self.server_state, app_state=state)
        return protocol

    async def on_tick(self, counter: int) -> bool:
        self._connections.close_overdue()
        self._pool.unload_idle(watches_memory=counter % _TICKS_BETWEEN_LOOKS == 0)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        if count := sum(model.users for model in self._pool.models):
            _LOG.info("Stopping once %d open request(s) are answered. A second signal stops at once.", count)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this lets a drained server exit with 0."""
        if self.should_exit:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        self.should_exit = True

    def handle_hangup(self, sig: int, frame: FrameType | None) -> None:
        """It is never the second signal, as one closed terminal may send several."""
        self.should_exit = True

    async def until_stopped(self) -> None:
        for model in self._pool.loaded:
            model.start()
        try:
            await self.serve(sockets=[])
        finally:
            self._listener.close()
            for model in self._pool.loaded:
                model.close()


def serve(cards: Sequence[Card], config: Config) -> None:
    server = Server(cards, config)
    sys.setswitchinterval(_SWITCH_SECONDS)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, server.handle_hangup)
    asyncio.run(server.until_stopped())
