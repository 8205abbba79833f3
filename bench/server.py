"""Starts `quantkit serve` on a free port of this machine, and talks to it with as little work as possible."""

import json
import re
import subprocess
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

import click

from bench.common import QUANTKIT

_PATIENCE = 600


@dataclass(frozen=True)
class Client:
    port: int
    key: str = ""

    @contextmanager
    def sent(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPConnection]:
        """Leaving the block disconnects."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE)) as connection:
            connection.request("GET" if data is None else "POST", path, data, headers)
            yield connection

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        with self.sent(path, body, **headers) as connection, connection.getresponse() as response:
            return response.status, json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.sent("/metrics") as connection:
            lines = connection.getresponse().read().decode().splitlines()
        samples = (line.removeprefix("quantkit_").split() for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}


def chunks_of(response: HTTPResponse) -> Iterator[Any]:
    """Of server-sent events, or of Ollama's lines."""
    for line in response:
        if line.startswith((b"data: {", b"{")):
            yield json.loads(line.removeprefix(b"data: "))


@contextmanager
def serving(*arguments: object) -> Iterator[tuple[Client, "subprocess.Popen[str]"]]:
    command = [*QUANTKIT, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stderr
        try:
            said = ""
            while not (found := re.search(r"^Serving .* at http://127\.0\.0\.1:(\d+)", said, re.MULTILINE)):
                if not (line := process.stderr.readline()):
                    raise click.ClickException(f"The server did not start:\n{said}")
                said += line
            threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()
            yield Client(int(found[1])), process
        finally:
            process.kill()
