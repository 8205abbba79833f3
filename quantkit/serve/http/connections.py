"""Accepts connections, and closes those that hold a place without sending a request.

uvicorn waits for a request's headers for ever, and accepts until the process has no file descriptor left.
"""

import asyncio
import socket
import ssl
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

ProtocolMaker = Callable[[dict[str, Any]], asyncio.Protocol]
"""From what its requests find in `scope["state"]`."""

_CONNECTIONS = 4096
_OTHER_FILES = 128
_GRACE_SECONDS = 1.0  # a new connection has this long to send its request, however full the server is
_POLL_SECONDS = 0.05


def connection_limit(places: int) -> int:
    """Raises the process's limit on open files, as far as is needed and allowed."""
    wanted = max(_CONNECTIONS, 2 * places) + _OTHER_FILES
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
            wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(wanted - _OTHER_FILES, wanted // 2)


class _Connection:
    def __init__(self, sock: socket.socket, protocol: ProtocolMaker, tls: ssl.SSLContext | None) -> None:
        self.socket, self.idle_since = sock, time.monotonic()
        self.requests = self.whole_requests = 0
        """Open ones whose headers have come, and whose bodies have too."""
        self.has_answered = self.is_closing = False
        self._transport: asyncio.Transport | None = None
        self._opening = asyncio.create_task(self._open(protocol, tls))
        self._opening.add_done_callback(lambda _: None if self._transport else sock.close())

    async def _open(self, protocol: ProtocolMaker, tls: ssl.SSLContext | None) -> None:
        with suppress(OSError):  # a failed handshake
            self._transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol({"connection": self}), self.socket, ssl=tls
            )

    def stop_opening(self) -> None:
        self._opening.cancel()

    def close(self) -> None:
        self.is_closing = True
        if not self._transport:
            self.stop_opening()
        elif self._transport.is_closing():
            pass
        elif self.has_answered:  # the end of that may be unsent
            self._transport.close()
        else:
            self._transport.abort()  # TLS would wait for the client to agree


def tracked(app: ASGIApp) -> ASGIApp:
    """Tells each connection what its requests are doing."""

    async def tracking(scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope["state"]["connection"]
        is_whole = False

        async def noting() -> Message:
            nonlocal is_whole
            message = await receive()
            if not (is_whole or message.get("more_body")):
                is_whole = True
                connection.whole_requests += 1
            return message

        connection.requests += 1
        try:
            await app(scope, noting, send)
        finally:
            connection.requests -= 1
            connection.whole_requests -= is_whole
            connection.idle_since, connection.has_answered = time.monotonic(), True

    return tracking


class Connections:
    def __init__(self, limit: int, timeout: float) -> None:
        self._limit, self._timeout = limit, max(timeout, _GRACE_SECONDS)
        self._open: list[_Connection] = []

    async def accept(
        self, listener: socket.socket, protocol: ProtocolMaker, tls: ssl.SSLContext | None
    ) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        try:
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # the client has left, or the system is short of descriptors
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                self._open.append(_Connection(sock, protocol, tls))
                await asyncio.sleep(0)
                while len(self._open) >= self._limit and not self._make_room():
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            for connection in self._open:  # uvicorn ends those that it knows
                connection.stop_opening()

    def close_overdue(self) -> None:
        """Those that owe a request's headers. The guard times a body, and answers."""
        self._open = [one for one in self._open if one.socket.fileno() >= 0]
        latest = time.monotonic() - self._timeout
        for connection in self._open:
            if connection.idle_since < latest and not (connection.requests or connection.is_closing):
                connection.close()

    def _make_room(self) -> bool:
        """Closes some that have owed a request for longest. Gives whether there is room already."""
        self.close_overdue()
        if len(self._open) < self._limit:
            return True
        latest = time.monotonic() - _GRACE_SECONDS
        idle = [one for one in self._open if not (one.whole_requests or one.is_closing)]
        for connection in sorted(idle, key=lambda one: one.idle_since)[: 1 + self._limit // 8]:
            if connection.idle_since < latest:
                connection.close()
        return False
